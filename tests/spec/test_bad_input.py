"""Each refusal names the file, the key or line, the cause and the fix."""

from pathlib import Path

import pytest

from outrider import spec
from outrider.model.errors import InputError
from outrider.spec.files import MAX_FILE_BYTES

IN_A_JOB = {
    "nedes = []": "jobs.a: unknown key `nedes`; did you mean `needs`?",
    "time-limit = '1m'": "did you mean `time_limit`?",
    "partition = 'x'": "did you mean `slurm.partition`?",
    "max_parallel = 2": "it belongs at the top of the scenario",
    "name = 'b'": "a job is named by its table",
    "env = ['A=1']": 'jobs.a.env: expected a table, not a list; write it like { key = "value" }',
    "metrics.loss = 'x'": "write { regex = ... }",
    "matrix = { a = [1], exclude = [{ a = 1 }] }": "list those that you want",
    "b.command = 'x'": 'put a name with a dot in quotes: [jobs."a.b"]',
    "script = 'x.sh'": "give `command` or `script`, not both",
    "nodes = 0": "jobs.a.nodes: expected at least 1, not 0",
    "nodes = '2'": "leave out the quotes",
    "gpus = true": "expected a whole number, not true",
    "exclusive = 'yes'": "expected true or false",
    "time_limit = 10": "jobs.a.time_limit: the duration `10` has no unit",
    "time_limit = '0s'": "longer than zero",
    "memory = 512": 'a size with its unit, such as "512M"',
    "setup = []": "not an empty list",
    "env = { 'A-B' = 1 }": "`A-B` cannot name a variable",
    "env.A = [1]": "jobs.a.env.A: expected a string, a number or a boolean",
    'env.A = "\\u0000"': "NUL character",
    "pass_env = ['A=hunter2']": "`A=...` cannot name a variable",
    "mounts = ['/ok:/ok', '/a:b']": "jobs.a.mounts[2]: expected",
    "hosts = 'n[1-'": "jobs.a.hosts: 'n[1-' is not a host list",
    "hosts = 'n[1-2]'\nexclude = 'n1'\nnodes = 2": "needs 2 node(s), but `hosts` names 1 that `exclude` leaves",
    "each = 'pairs'": "did you mean `pair`?",
    "each = 'pair'\nnodes = 3": "`each` makes jobs of 2 node(s), but `nodes` is 3",
    "matrix.x = []": "would make no jobs",
    "matrix = ['x']": "a table of lists or a list of tables",
    "matrix.x = [1, '1']": "two jobs would be named `a[x=1]`",
    "matrix.nodes = [1, 0]": "jobs.a.matrix.nodes[2]: expected at least 1",
    "matrix.cluster = ['slurn']": "unknown cluster `slurn`; did you mean `slurm`?",
    "matrix.'a b' = [1]": "cannot name a variable",
    "repeat = 200_001": "at least 200,001 jobs, and the limit is 200,000",
    "each = 'all-pairs'\nhosts = 'n[1-9000]'": "at least 40,495,500 jobs",
    "repeat = 100_000\nexclude = 'n[1-9000]'": "more than the limit of 1 GiB",
    "pool = 'q'": "unknown pool `q`; define it in a [pools.NAME] table",
    "pool = 'h100'\npool_units = 5": "takes 5 units of the pool `h100`, whose size is 4",
    "pool = 'h100'\npool_units = 'gpus'": "asks for none",
    "preflight = 'outrider:gpus'": "did you mean `outrider:gpu`?",
    "workspace = 'w'": "unknown workspace `w`",
    "bare = true\nsetup = 'x'\nstall_timeout = '1m'": "provides `setup`, `stall_timeout`",
    "notice_before = '1m'": "counts back from `time_limit`",
    "notice_before = '1m'\ntime_limit = '60s'": "not less than the time limit of 1m",
    "notice_signal = 'KILL'": "cannot catch SIGKILL",
    "notice_signal = 10": 'a name such as "SIGUSR1"',
    "metrics.m.regex = '('": "jobs.a.metrics.m.regex: `(` is not a valid pattern (missing )",
    "metrics.m.regex = '(?<=x)(1)'": "RE2 has no look-around",
    "metrics.m = { min = 2, max = 1 }": "no value could pass",
    "metrics.m.min = nan": "a finite number",
    "metrics.m.min = '$(flor)'\nmatrix.floor = [1]": "did you mean `floor`?",
    "metrics.m.min = '$(x)'\nmatrix.x = ['high']": "$(x) is `high` in one row",
    "junit = '../junit.xml'": "inside the output folder",
    "slurm = 'batch'": "jobs.a.slurm: expected a table",
    "slurm.nice = inf": "a finite number",
    "slurm" + ".a" * 40 + " = 1": "nests more than 32 deep",
    "image = torch:2": "line 4: not valid TOML (Invalid value): `image = torch:2`; put text in quotes",
    "image = “torch”": "use straight quotes",
    'cwd = "C:\\work"': "single quotes",
    "bare = True": "lower case",
    "command = 'y'": "may be given only once",
    "cwd = " + "[" * 5000: "nested too deeply",
}

AT_THE_TOP = {
    "time_limit = '1m'": "it belongs in a [jobs.NAME] table, or in [defaults]",
    "cluster = 'gpu'": "cluster: unknown cluster `gpu`; choose from `local`, `slurm`",
    "train.command = 'x'": "a job's table is [jobs.train]",
    "jobs.command = 'x'": "jobs.command: it belongs in a table with a name, such as [jobs.NAME]",
    "jobs.b = 'x'": "write { command = ... }",
    "pools.p = 8": "write { size = ... }",
    "cluster.gpu.backend = 'slurm'": "to define one, write [clusters.NAME]",
    "clusters.gpu.nodes = 1": "clusters.gpu: `backend` is missing",
    "clusters.gpu.backend = 'k8s'": "unknown back end `k8s`",
    "clusters.slurm.storage = 'gs://b'": "expected a path, pvc:NAME or s3://NAME",
    "pools.p.store = '/x'": "pools.p: `size` is missing",
    "workspaces.w.git = 'x'": "workspaces.w: `path` is missing",
    "workspaces.w = { path = '/w', git = 'x', copy = '/y' }": "give `git` or `copy`, not both",
    "workspaces.w = { path = '/w', ref = 'v1' }": "means nothing without `git`",
    "workspaces.w = { path = '/w', git = '--upload-pack=x' }": "take for an option",
    "rules = [{ match = 'a', verdict = 'user' }, { match = '[', verdict = 'user', cause = 'mine' }]": (
        "rules[2] (mine): match: `[` is not a valid pattern"
    ),
    "rules = [{ match = 'a' }]": "rules[1]: `verdict` is missing",
    "rules = [{ match = 'a', verdict = 'infr' }]": "did you mean `infra`?",
    "jobs.b.nodes = 1": "jobs.b: there is nothing to run",
    "jobs.b.script = 'gone.sh'": "jobs.b.script: cannot read",
    'jobs."\\u001b[2J".nodes = 0': 'jobs."\\u001b[2J".nodes',
    "jobs.b = { command = 'x', repeat = 1 }\njobs.'b[0]'.command = 'x'": "two jobs would be named `b[0]`",
}


def test_mistakes_in_a_job(refusal):
    for lines, expected in IN_A_JOB.items():
        message = refusal(f"pools.h100.size = 4\n[jobs.a]\ncommand = 'x'\n{lines}\n")
        assert message.startswith("scenario.toml: ")
        assert expected in message


def test_mistakes_elsewhere(refusal):
    for lines, expected in AT_THE_TOP.items():
        message = refusal(f"jobs.a.command = 'x'\n{lines}\n")
        assert message.startswith("scenario.toml: ")
        assert expected in message


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", "no jobs"), ("[jobs]", "no jobs"), ("[[jobs]]\nname = 'a'", "single brackets"), ("jobs:\n  a:", "is TOML")],
)
def test_files_without_jobs(refusal, text, expected):
    assert expected in refusal(text)


def test_a_huge_matrix_is_refused_before_it_is_expanded(refusal):
    axes = "\n".join(f"matrix.k{number} = [1, 2]" for number in range(200))
    assert "the limit is 200,000" in refusal(f"[jobs.a]\ncommand = 'x'\n{axes}")


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "latin").write_bytes(b"#\n# caf\xe9\n")
    (tmp_path / "binary").write_bytes(b"\x7fELF\0\0")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    expected = {
        "missing": "No such file",
        ".": "Is a directory",
        "latin": "line 2 .* save the file as UTF-8",
        "binary": "not a text file",
        "huge": "limit of 16 MiB",
    }
    for name, cause in expected.items():
        with pytest.raises(InputError, match=f"^{name}: .*{cause}"):
            spec.load(Path(name))
