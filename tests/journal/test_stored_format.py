"""`run-format-1` is a real run, killed once and resumed. Every later version must open it: never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest

from outrider import reports
from outrider.journal import read_state
from tests.support import log_of, outrider, results

STORED = Path(__file__).parent / "run-format-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def without_additions(now, then):
    if isinstance(then, dict):
        return {key: without_additions(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [without_additions(*pair) for pair in zip(now, then, strict=True)]
    return now


def test_the_journal_still_gives_the_results_that_it_gave(folder):
    then = json.loads((STORED / "results.json").read_text())

    reports.write_all(read_state(folder), folder)

    assert without_additions(json.loads((folder / "results.json").read_text()), then) == then


def test_it_still_resumes_from_where_its_first_runner_died(folder):
    (folder / "journal/000002.jsonl").unlink()
    shutil.rmtree(folder / "jobs/last")

    outrider("resume", folder, status=1)

    attempts = {name: len(job["attempts"]) for name, job in results(folder).items()}
    assert attempts == {name: len(job["attempts"]) for name, job in results(STORED).items()}
    assert log_of(folder, "last") == "last\n"
