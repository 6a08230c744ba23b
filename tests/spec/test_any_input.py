"""Whatever is read gives a plan that the journal can store, or a clear error."""

import msgspec
import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from outrider import spec
from outrider.model.errors import InputError
from outrider.model.plan import Plan
from outrider.spec import keys

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])

WORDS = [
    "",
    "a",
    "b",
    "a[0]",
    "1m",
    "never",
    "n[1-3]",
    "node",
    "all-pairs",
    "gpus",
    "$(a)",
    "1G",
    "/a:/b",
    "slurm",
    "(",
]
names = st.sampled_from(["a", "b", "nodes", "cluster", "min", "regex", "size", "path", "git", "command"])
scalars = (
    st.sampled_from(WORDS)
    | st.integers(-1, 3)
    | st.sampled_from([True, 1.5, float("nan"), 10**30])
    | st.text(max_size=3)
)
flat = scalars | st.lists(scalars, max_size=2)
values = flat | st.dictionaries(names, flat | st.dictionaries(names, flat, max_size=2), max_size=2)


def check(load):
    try:
        plan = load().plan
    except InputError as error:
        message = str(error)
        assert message.isprintable()
        assert len(message) < 1000
        return None
    assert msgspec.json.decode(msgspec.json.encode(plan), type=Plan) == plan
    assert len({job.name for job in plan.jobs}) == len(plan.jobs) > 0
    return plan


@settings(in_one_folder, max_examples=40)
@given(values)
def test_any_value_under_every_key(tmp_path, value):
    job = {"command": "x"}
    documents = [{"jobs": {"a": {**job, key: value}, "b": job}} for key in keys.JOB.keys]
    documents += [{"jobs": {"a": job}, key: value} for key in keys.SCENARIO.keys]
    documents += [{"jobs": {"a": job}, "clusters": {"local": {key: value}}} for key in keys.CLUSTER_KEYS]
    for document in documents[len(str(value)) % 4 :: 4]:
        check(lambda document=document: spec.load_tables(document, folder=tmp_path))


@in_one_folder
@given(st.lists(st.sampled_from([*keys.JOB.keys, *keys.SCENARIO.keys, "a", '"', ""]), max_size=3), scalars)
def test_any_override(tmp_path, path, value):
    override = f"{'.'.join(path)}={value}"
    check(lambda: spec.load_tables({"jobs": {"a": {"command": "x"}}}, folder=tmp_path, overrides=[override]))


@in_one_folder
@given(st.integers(0, 60), st.binary(max_size=4), st.integers(0, 3))
def test_any_damage_to_a_file(tmp_path, position, inserted, removed):
    data = tomli_w.dumps({"jobs": {"a": {"command": ["x", "$(k)"], "matrix": {"k": [1]}}}}).encode()
    path = tmp_path / "s.toml"
    path.write_bytes(data[:position] + inserted + data[position + removed :])
    check(lambda: spec.load(path))


WAITS = ("needs", "after_start", "stop_after")


@in_one_folder
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from(WAITS), st.sampled_from("abcd")), max_size=5))
def test_a_graph_is_accepted_only_if_every_job_can_end(tmp_path, edges):
    tables = {name: {"command": "x"} for name in "abcd"}
    for name, key, target in edges:
        tables[name].setdefault(key, []).append(target)
    plan = check(lambda: spec.load_tables({"jobs": tables}, folder=tmp_path))

    def all_end(unless_stopped):
        started, ended = set(), set()
        for _ in range(8):
            for name, table in tables.items():
                if ended >= set(table.get("needs", ())) and started >= set(table.get("after_start", ())):
                    started.add(name)
                if name in started and (not unless_stopped or ended >= set(table.get("stop_after", ()))):
                    ended.add(name)
        return len(ended) == len(tables)

    assert plan or not all_end(unless_stopped=True)
    assert not plan or all_end(unless_stopped=False)
