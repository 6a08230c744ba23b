import gzip
import json

import pytest
from click.testing import CliRunner

from outrider.cli.explain import explain
from tests.support import outrider

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ecc.log.gz").write_bytes(gzip.compress(f"start\n{ECC}\n".encode()))
    return tmp_path


def test_each_log_gets_a_line_of_json_and_a_missing_one_exits_2():
    done = outrider("explain", "--json", "ecc.log.gz", "absent.log", "-", input="KeyError: 'x'\n", status=2)
    first, second = map(json.loads, done.stdout.splitlines())
    assert first == {
        "log": "ecc.log.gz",
        "verdict": "infra",
        "cause": "gpu-ecc",
        "explanation": "A GPU's memory has an uncorrectable error.",
        "evidence": ECC,
        "line": 2,
    }
    assert (second["log"], second["verdict"]) == ("-", "user")
    assert "absent.log: No such file" in done.stderr


def test_a_person_sees_the_deciding_line_and_its_number():
    result = CliRunner().invoke(explain, input=gzip.compress(f"start\n{ECC}\n".encode()))
    assert result.output.splitlines()[::2] == ["standard input: infra (gpu-ecc)", f"  line 2: {ECC}"]


def test_the_configured_rules_apply(folder):
    (folder / "outrider.toml").write_text('[[rules]]\nmatch = "ECC"\nverdict = "user"\ncause = "ours"\n')
    assert "user (ours)" in CliRunner().invoke(explain, ["ecc.log.gz"]).output


def test_a_bad_rule_exits_2_and_is_named(folder):
    (folder / "outrider.toml").write_text('[[rules]]\nmatch = "(oops"\nverdict = "user"\ncause = "ours"\n')
    assert "rules" in outrider("explain", "ecc.log.gz", status=2).stderr
