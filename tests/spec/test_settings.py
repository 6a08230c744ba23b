"""Config files, the choice of cluster, `--set`, and credentials."""

import os
from pathlib import Path

import msgspec
import pytest

from outrider import spec
from outrider.model.errors import InputError
from outrider.model.plan import Cluster, Pool
from outrider.spec.backends import backend_names
from tests.support import write_scenario

ONE_JOB = "jobs.a.command = 'x'\n"


@pytest.fixture
def user_file():
    path = Path(os.environ["XDG_CONFIG_HOME"], "outrider", "config.toml")
    path.parent.mkdir(parents=True)
    return path


def rule(cause):
    return f"rules = [{{ match = 'x', verdict = 'infra', cause = '{cause}' }}]\n"


def test_the_scenario_is_over_the_project_and_that_over_the_user(plan, user_file):
    user_file.write_text(rule("user") + "clusters.c = { backend = 'slurm', slurm = { a = 1, b = 1, c = 1 } }")
    Path("outrider.toml").write_text(rule("project") + "clusters.c.slurm = { b = 2, c = 2 }")
    loaded = plan(rule("scenario") + ONE_JOB + "clusters.c.slurm.c = 3", cluster="c")
    assert loaded.jobs[0].native == {"a": 1, "b": 2, "c": 3}
    assert [rule.cause for rule in loaded.rules] == ["scenario", "project", "user"]
    assert spec.load_config().cluster("c") == Cluster("c", "slurm", options={"a": 1, "b": 2, "c": 2})


def test_a_pool_has_one_size_in_one_store(refusal, plan, user_file):
    user_file.write_text("pools.p = { size = 8, store = 'pools' }")
    assert spec.load_config().pools == {"p": Pool("p", 8, str(user_file.parent / "pools"))}
    assert f"size 4 here but 8 in {user_file}" in refusal(ONE_JOB + "pools.p.size = 4")
    elsewhere = plan(ONE_JOB + "jobs.a.pool = 'p'\npools.p = { size = 4, store = '/other' }")
    assert elsewhere.pools == {"p": Pool("p", 4, "/other")}


def test_a_mistake_in_a_config_file_names_that_file(refusal):
    Path("outrider.toml").write_text("max_parallel = 2")
    assert refusal(ONE_JOB).startswith("outrider.toml: unknown key `max_parallel`; a config file holds only")


def test_a_scenario_may_have_the_project_files_name():
    Path("outrider.toml").write_text(rule("once") + ONE_JOB)
    assert len(spec.load(Path("outrider.toml")).plan.rules) == len(spec.load_config().rules) == 1


def test_precedence_of_the_cluster(plan, refusal, monkeypatch, caplog):
    def clusters(**options):
        text = "cluster = 'slurm'\n" + ONE_JOB + "jobs.own = { command = 'x', cluster = 'sagemaker' }"
        return [job.cluster for job in plan(text, **options).jobs]

    assert clusters() == ["slurm", "sagemaker"]
    assert spec.load_config().cluster(None).name == "local"
    monkeypatch.setenv("OUTRIDER_CLUSTER", "ray")
    assert clusters() == ["ray", "sagemaker"]
    assert spec.load_config().cluster(None).name == plan(ONE_JOB).source.cluster == "ray"
    assert clusters(cluster="local") == ["local", "sagemaker"]
    assert "does not move jobs that name their own cluster: `own`" in caplog.text
    assert clusters(overrides=["cluster=local"]) == ["local", "local"]
    monkeypatch.setenv("OUTRIDER_CLUSTER", "rey")
    assert refusal(ONE_JOB) == "OUTRIDER_CLUSTER: unknown cluster `rey`; did you mean `ray`?"


def test_an_installed_back_end_is_a_cluster_and_has_a_table(jobs, tmp_path, monkeypatch):
    assert "pbs" not in backend_names()
    package = tmp_path / "pbs-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: pbs\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[outrider.backends]\npbs = not_imported:Backend\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert jobs(ONE_JOB + "jobs.a.pbs.queue = 'q'", cluster="pbs")["a"].native == {"queue": "q"}


TWO_JOBS = """
defaults.time_limit = "1m"
jobs.a = { command = "x", time_limit = "2m", matrix.suite = ["core", "io"] }
jobs."b.c" = { command = "x", image = "i" }
"""


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("time_limit=01:00:00", "time_limit", [3600, 3600, 3600]),
        ("defaults.time_limit=1h", "time_limit", [120, 120, 3600]),
        ('jobs."b.c".nodes=2', "nodes", [1, 1, 2]),
        ("image=", "image", [None, None, None]),
        ("matrix.suite=1.10", "name", ["a[suite=1.10]", "b.c"]),
        ("jobs.new.command=y", "command", ["x", "x", "x", "y"]),
    ],
)
def test_where_an_override_lands(plan, override, key, expected):
    assert [getattr(job, key) for job in plan(TWO_JOBS, overrides=[override]).jobs] == expected


def test_override_values_are_toml_unless_text_is_wanted(plan):
    overrides = ["command=true", "env.V=1.10", "env.Q='a b'", "env.E=a=b", "env.H=1 # 2", "env.L=1,", "exclusive=true"]
    native = ["local.n=2", "local.list=[1, 2]", "local.time=01:00:00", "local.word=batch"]
    loaded = plan(ONE_JOB, overrides=[*overrides, *native, "name=2026", "max_parallel=1", "max_parallel=3"])
    (job,) = loaded.jobs
    assert (job.command, job.exclusive, loaded.name, loaded.max_parallel) == ("true", True, "2026", 3)
    assert job.env == {"V": "1.10", "Q": "a b", "E": "a=b", "H": "1 # 2", "L": "1,"}
    assert job.native == {"n": 2, "list": [1, 2], "time": "01:00:00", "word": "batch"}


def test_bad_overrides(refusal):
    expected = {
        "nodes": "expected KEY=VALUE",
        "nodes=two": "nodes: expected a whole number",
        "nodse=2": "did you mean `nodes`?",
        "a.nodes=2": "did you mean `jobs.a.nodes`?",
        "jobs.aa.nodes=2": "unknown job `aa`; did you mean `a`?",
        "matrix.other=1": "no job has this matrix axis",
        "env.A=\udcff": "not UTF-8",
    }
    for override, cause in expected.items():
        message = refusal(TWO_JOBS, overrides=[override])
        assert message.startswith("--set: ")
        assert cause in message


def with_git(url):
    return f"workspaces.src = {{ path = '/w', git = '{url}' }}\njobs.a = {{ command = 'x', workspace = 'src' }}"


@pytest.mark.parametrize(
    ("url", "clean", "secret"),
    [
        ("https://me:p@ss%2F@example.org:8443/a@b.git", "https://example.org:8443/a@b.git", "me:p@ss%2F"),
        ("HTTPS://hunter2@example.org/a.git", "HTTPS://example.org/a.git", "hunter2"),
        ("ssh://me:hunter2@example.org/a.git", "ssh://example.org/a.git", "me:hunter2"),
    ],
)
@pytest.mark.parametrize("override", [None, "workspaces.src.git={}", "workspaces.src={{ git = '{}' }}"])
def test_credentials_never_enter_the_plan(tmp_path, url, clean, secret, override):
    path = write_scenario(tmp_path, with_git("old" if override else url))
    loaded = spec.load(path, overrides=[override.format(url)] if override else [])
    (job,) = loaded.plan.jobs
    assert (job.workspace.git, loaded.secrets) == (clean, {"OUTRIDER_GIT_SRC": secret})
    assert job.pass_env == (job.workspace.credentials_env,) == ("OUTRIDER_GIT_SRC",)
    assert secret not in msgspec.json.encode(loaded.plan).decode() + repr(loaded)
    assert spec.load(path, overrides=loaded.plan.source.overrides).plan.jobs == (job,)


def test_urls_without_secrets_are_left_alone(jobs):
    for url in ("ssh://git@example.org:22/a.git", "git@example.org:a.git", "https://example.org:8443/a@b", "/srv/a"):
        job = jobs(with_git(url))["a"]
        assert (job.workspace.git, job.pass_env) == (url, ())


def test_messages_hold_no_credentials(refusal):
    url = "https://me:hunter2@example.org/a.git"
    for text in (f"git = {url}", f"workspaces.src = '{url}'", with_git(url.replace("2@", "2/x@"))):
        assert "hunter2" not in refusal(text)
    assert "hunter2" not in refusal(ONE_JOB, overrides=[url])


def test_unknown_clusters_are_refused_outside_a_scenario():
    with pytest.raises(InputError, match=r"^unknown cluster `nope`; choose from `local`"):
        spec.load_config().cluster("nope")
