import pytest

from outrider.model.errors import InputError
from outrider.model.races import races
from outrider.runner.clusters import check_plan
from tests.core.bench import ECC, Bench, job


def stopping(**targets):
    return [job(name, stop_after=tuple(others)) for name, others in targets.items()]


def test_only_jobs_on_a_cycle_are_in_a_race():
    jobs = stopping(a="b", b="c", c="as", d="e", e="d", w="a", s="t", t="")

    assert races(jobs) == {"a": "a", "b": "a", "c": "a", "d": "d", "e": "d"}


def test_races_take_turns_at_seats_that_fit_only_one():
    bench = Bench(*stopping(a="b", c="d", b="a", d="c"), max_parallel=2)
    assert bench.submitted == ["a", "b"]

    bench.start("a")
    bench.fail("b", ECC)
    bench.wait(60)
    assert bench.submitted == ["b"]

    bench.succeed("b")
    bench.finish("a", code=143, stopped="asked")
    assert bench.submitted == ["c", "d"]


def test_a_race_that_cannot_fit_is_bad_input():
    with pytest.raises(InputError, match="one of 2 jobs that stop after each other"):
        check_plan(Bench(*stopping(a="b", b="a"), max_parallel=1).state.plan, {})
