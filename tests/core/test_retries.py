import msgspec
import pytest

from outrider.model import facts, steps
from outrider.model.records import Judgement
from tests.core.bench import ECC, Bench, job

PREEMPTED = Judgement("preempted", "preemption", "It was preempted.")


def blaming(node):
    return msgspec.structs.replace(ECC, blamed=(node,))


def attempts_until_the_end(judgement, **keys):
    bench = Bench(job("a", **keys))
    while bench["a"].outcome is None:
        bench.fail("a", judgement)
        bench.wait(1000)
    return len(bench["a"].attempts), bench["a"].outcome


@pytest.mark.parametrize(
    ("judgement", "keys", "expected"),
    [
        (Judgement("user", "bug"), {}, (1, "failed")),
        (ECC, {}, (4, "errored")),
        (ECC, {"retries": 0}, (1, "errored")),
        (Judgement("unclear", "sigkill"), {}, (2, "failed")),
        (Judgement("unclear", "sigkill"), {"retries": 0}, (1, "failed")),
        (Judgement("infra", "flaky", retries=1), {"retries": 9}, (2, "errored")),
        (PREEMPTED, {"retries": 0}, (5, "errored")),
        (Judgement("preempted", "time-limit"), {"resumable": True, "attempts_without_progress": 2}, (2, "failed")),
    ],
)
def test_each_verdict_has_its_own_budget(judgement, keys, expected):
    assert attempts_until_the_end(judgement, **keys) == expected


def test_a_checkpoint_renews_the_budget_for_preemptions():
    bench = Bench(job("a", resumable=True, attempts_without_progress=2))

    for _ in range(10):
        bench.feed(facts.Saved(bench.attempt("a")))
        bench.fail("a", PREEMPTED)

    assert bench.submitted == ["a"]


def test_the_last_attempt_gets_only_what_is_left_of_the_total_time():
    bench = Bench(job("a", resumable=True, time_limit=60, total_time_limit=100))
    bench.fail("a", Judgement("preempted", "time-limit"), after=60)
    assert bench["a"].time_limit_of(bench["a"].attempts[-1]) == 40

    bench.fail("a", Judgement("preempted", "time-limit"), after=35)

    assert (bench["a"].outcome, bench["a"].reason) == ("failed", "used up its total_time_limit of 1m40s")


def test_the_pause_doubles_with_jitter():
    bench, pauses = Bench(job("a")), []
    for _ in range(3):
        bench.fail("a", ECC)
        pauses.append(bench.core.next_alarm() - bench.now)
        bench.wait(pauses[-1] + 0.001)

    assert all(base < pause <= base * 1.25 for base, pause in zip((10, 20, 40), pauses, strict=True))


def test_a_failure_is_not_judged_until_the_scheduler_lets_go():
    bench = Bench(job("a"))
    bench.start("a")

    bench.finish("a", code=1)
    assert bench.commands == []
    bench.gone("a")

    assert bench.asked(steps.Judge) == ["a"]


def test_a_blamed_node_is_avoided_by_the_retry_by_queued_jobs_and_by_later_ones():
    pinned = job("pinned", hosts=("n1",), after=("a",))
    bench = Bench(job("a", retry_delay=0), job("queued"), job("later", after=("a",)), pinned)

    bench.fail("a", blaming("n1"))
    assert steps.Avoid(bench.attempt("queued"), ("n1",)) in bench.commands
    bench.succeed("a")

    assert [bench[name].attempts[-1].avoid for name in ("a", "later", "pinned")] == [("n1",), ("n1",), ()]


def test_a_cause_that_shows_everywhere_is_no_nodes_fault():
    bench = Bench(job("a", retry_delay=0, retries=9))
    for node in ("n1", "n2"):
        bench.fail("a", blaming(node), node)
    assert list(bench.state.blamed) == ["n1", "n2"]

    for node in ("n3", "n4"):
        bench.fail("a", blaming(node), node)

    assert bench.state.blamed == {}


def test_a_job_that_someone_else_cancels_is_not_retried():
    bench = Bench(job("a"))
    bench.start("a")

    bench.gone("a", "cancelled")

    assert (bench["a"].outcome, bench["a"].reason) == ("cancelled", "cancelled outside Outrider")
