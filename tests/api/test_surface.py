"""Whatever is public has to keep working, so nothing becomes public by accident."""

import re
from dataclasses import fields
from importlib.metadata import version

import pytest

import outrider
from outrider import current
from tests.support import ROOT

MANUAL = "".join((ROOT / "docs" / page).read_text() for page in ("python.md", "pools.md", "preemption.md"))


def undocumented(names):
    return [name for name in names if name[0] != "_" and not re.search(rf"`(\w+\.)*{name}\b", MANUAL)]


def test_every_attribute_of_a_public_object_is_documented(tmp_path):
    job = outrider.Job("a", "true")
    run = outrider.start(job, out=tmp_path / "run")
    result = run.wait()
    objects = [job, run, result, result["a"], result["a"].attempts[0], outrider.slot("p", size=1), current]

    for each in (*objects, outrider.TrackedJob, outrider.OutriderError(), current.Notice({})):
        assert undocumented(set(dir(each)) - set(dir(dict)) - set(dir(Exception))) == []


@pytest.mark.parametrize("record", [outrider.JobResult, outrider.AttemptResult])
def test_a_field_can_be_added_anywhere_in_a_result(record):
    assert all(field.kw_only for field in fields(record))


def test_the_version_is_the_packages():
    assert outrider.__version__ == version("outrider")
