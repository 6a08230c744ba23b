"""`matrix`, `repeat` and `each`."""

from collections import Counter
from itertools import combinations

import pytest

from outrider.model.plan import Metric


def test_a_product_is_named_and_exported(jobs):
    loaded = jobs('jobs.t = { command = "true", env = { a = "lost", K = "k" }, matrix = { a = [1, 2.5], b = [true] } }')
    assert list(loaded) == ["t[a=1,b=true]", "t[a=2.5,b=true]"]
    job = loaded["t[a=2.5,b=true]"]
    assert (job.group, job.row, job.env) == ("t", {"a": "2.5", "b": "true"}, {"a": "2.5", "b": "true", "K": "k"})


def test_a_number_that_becomes_text_keeps_its_spelling(jobs):
    text = "jobs.t = { command = ['x', 1e-4], env.V = 1_000.50, matrix.py = [3.9, 3.10], local.rate = 0.50 }"

    job = jobs(text)["t[py=3.10]"]

    assert (job.command, job.env) == (("x", "1e-4"), {"V": "1000.50", "py": "3.10"})
    assert type(job.native["rate"]) is float
    assert list(jobs(text, overrides=["matrix.py=[3.20]"])) == ["t[py=3.20]"]


def test_only_four_matrix_keys_set_job_keys(jobs):
    first, second = jobs("""
        clusters.gpu = { backend = "slurm", retries = 7, slurm.qos = "low" }
        pools.p.size = 8
        [jobs.t]
        command = "true"
        pool = "p"
        pool_units = "nodes"
        matrix = [{ nodes = 4, gpus = 8, image = "i", cluster = "gpu", cpus = 3 }, { cpus = 1 }]
    """).values()
    assert (first.nodes, first.gpus, first.image, first.cluster, first.cpus) == (4, 8, "i", "gpu", None)
    assert (first.retries, first.native, first.pool_units) == (7, {"qos": "low"}, 4)
    assert (second.cluster, second.retries, second.native, second.pool_units) == ("local", 3, {}, 1)


def test_values_replace_references_once_and_stay_text(jobs):
    (job,) = jobs("""
        [jobs.t]
        command = ["run", "--x=$(a)/$(b)", "$(hostname)", "$$(a)", "$$(other)"]
        setup = ["prepare", "$(b)"]
        env.NOTE = "$(b)!"
        checkpoint_dir = "ckpt/$(b)"
        matrix = { a = ['$(b) "; \\1'], b = ["é"] }
    """).values()
    assert job.command == ("run", '--x=$(b) "; \\1/é', "$(hostname)", "$(a)", "$$(other)")
    assert (job.setup, job.env["NOTE"], job.checkpoint_dir) == (("prepare", "é"), "é!", "ckpt/é")
    assert job.env["a"] == '$(b) "; \\1'


def test_nothing_is_pasted_into_a_shell_string(jobs, caplog):
    (job,) = jobs('jobs.t = { command = "echo $(a)", matrix.a = ["x"] }').values()
    assert job.command == "echo $(a)"
    assert 'for the matrix value, write "$a"' in caplog.text


def test_thresholds_vary_by_row(jobs):
    loaded = jobs('jobs.t = { command = "x", matrix.floor = [1, "2.5"], metrics.bw = { min = "$(floor)", max = 9 } }')
    assert [job.metrics for job in loaded.values()] == [{"bw": Metric(min=low, max=9)} for low in (1, 2.5)]


def test_repeat(jobs):
    loaded = jobs('jobs.t = { command = ["shard", "$(OUTRIDER_INDEX)"], repeat = 2, matrix.a = ["x"] }')
    assert list(loaded) == ["t[a=x][0]", "t[a=x][1]"]
    job = loaded["t[a=x][1]"]
    assert job.env == {"a": "x", "OUTRIDER_INDEX": "1", "OUTRIDER_COUNT": "2"}
    assert (job.command, job.row) == (("shard", "1"), {"a": "x"})
    assert list(jobs('jobs.t = { command = "x", repeat = 1 }')) == ["t[0]"]


def test_a_hundred_thousand_jobs_share_their_parts_and_one_barrier(plan):
    loaded = plan("""
        jobs.a = { command = ["x"], repeat = 50_000 }
        jobs.b = { command = ["y"], repeat = 50_000, needs = "a" }
    """)
    assert len(loaded.jobs) == 100_000
    assert loaded.jobs[-1].needs == ("a",)
    assert loaded.jobs[-1].command is loaded.jobs[-2].command


@pytest.mark.parametrize(
    ("each", "names"),
    [
        ('"node"', ["t[n1]", "t[n2]", "t[n3]", "t[n4]", "t[n5]"]),
        ('"pair"', ["t[n1,n2]", "t[n3,n4]"]),
        ("4", ["t[n[1-4]]"]),
    ],
)
def test_each_makes_disjoint_pinned_jobs(plan, each, names):
    loaded = plan(f'defaults.nodes = 9\njobs.t = {{ command = "x", hosts = "n[1-6]", exclude = "n6", each = {each} }}')
    assert [job.name for job in loaded.jobs] == names
    assert all(job.pinned and job.each == each.strip('"') and not job.after for job in loaded.jobs)
    assert loaded.surveys == {"t": ("n1", "n2", "n3", "n4", "n5")}


@pytest.mark.parametrize("count", [2, 3, 4, 7, 16])
def test_all_pairs_take_the_fewest_rounds_and_never_share_a_node(jobs, count):
    loaded = jobs(f'jobs.t = {{ command = "x", hosts = "n[1-{count}]", each = "all-pairs" }}')
    hosts = [f"n{number + 1}" for number in range(count)]
    assert Counter(job.hosts for job in loaded.values()) == Counter(combinations(hosts, 2))
    earlier, round_of = {}, {}
    for name, job in loaded.items():
        earlier[name] = set(job.after).union(*(earlier[other] for other in job.after))
        round_of[name] = 1 + max((round_of[other] for other in job.after), default=0)
    for first, second in combinations(loaded.values(), 2):
        assert first.name in earlier[second.name] or not set(first.hosts) & set(second.hosts)
    assert max(round_of.values()) == count - 1 + count % 2


def test_rows_of_a_survey_take_turns_on_a_node(jobs):
    loaded = jobs('jobs.t = { command = "x", hosts = "n[1-2]", each = "node", matrix.a = [1, 2] }')
    assert [job.after for job in loaded.values()] == [(), (), ("t[a=1][n1]",), ("t[a=1][n2]",)]


def test_selecting_from_a_survey_brings_no_other_pairs(jobs):
    loaded = jobs('jobs.t = { command = "x", hosts = "n[1-4]", each = "all-pairs" }', patterns=["n4"])
    assert {name: job.after for name, job in loaded.items()} == {
        "t[n1,n4]": (),
        "t[n2,n4]": ("t[n1,n4]",),
        "t[n3,n4]": ("t[n2,n4]",),
    }


def test_each_without_hosts_asks_the_cluster_once(jobs, refusal):
    asked = []

    def list_nodes(cluster, job):
        asked.append((cluster.backend, job.gpus))
        return ["a", "b", "c"]

    text = 'jobs.t = { command = "x", each = "pair", gpus = 8, exclude = "a", matrix.k = [1, 2] }'
    assert list(jobs(text, cluster="slurm", list_nodes=list_nodes)) == ["t[k=1][b,c]", "t[k=2][b,c]"]
    assert asked == [("slurm", 8)]
    assert "which a dry run does not do" in refusal(text)
    assert "the cluster `local` has 1 that could take" in refusal(text, list_nodes=lambda *_: ["a", "b"])
