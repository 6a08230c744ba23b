from outrider.model import facts, steps
from tests.core.bench import Bench, job


def grant(bench, name):
    bench.feed(steps.SlotGranted(bench.state.next_attempt(bench[name], 0).name))


def test_a_slot_is_held_from_before_the_submit_until_the_job_is_gone():
    bench = Bench(job("a", pool="p"))
    assert (bench.asked(steps.RequestSlot), bench.submitted) == (["a"], [])
    grant(bench, "a")

    bench.succeed("a")
    assert (bench["a"].outcome, bench.asked(steps.ReleaseSlot)) == ("passed", [])
    bench.gone("a")

    assert bench.asked(steps.ReleaseSlot) == ["a"]


def test_a_stuck_job_keeps_its_slot():
    bench = Bench(job("a", pool="p"))
    grant(bench, "a")
    bench.finish("a", code=1)

    bench.wait(300)

    assert (bench["a"].outcome, bench.asked(steps.ReleaseSlot)) == ("errored", [])


def test_the_two_waits_have_separate_clocks_and_the_skip_comes_once_it_is_gone():
    bench = Bench(job("a", pool="p", slot_timeout=60, queue_timeout=60, on_no_capacity="skip"))
    bench.wait(59)
    grant(bench, "a")
    bench.feed(facts.Accepted(bench.attempt("a"), "1"), facts.Queued(bench.attempt("a"), "Resources"))
    bench.wait(59)
    assert bench.commands == []

    bench.wait(1)
    assert (bench.asked(steps.Cancel), bench["a"].outcome) == (["a"], None)
    bench.gone("a", "cancelled")

    assert (bench["a"].outcome, bench.state.exit_code) == ("skipped", 0)
    assert bench["a"].reason == "no capacity: got no machines within 1m (Resources)"


def test_a_slot_time_out_says_who_held_the_pool():
    bench = Bench(job("a", pool="p", slot_timeout=5))
    bench.feed(steps.SlotBusy(bench.commands[0].attempt, "held by nightly"))

    bench.wait(5)

    assert (bench["a"].reason, bench.state.exit_code) == ("no capacity: got no slot within 5s (held by nightly)", 75)
    assert isinstance(bench.commands[0], steps.ReleaseSlot)


def test_a_job_that_has_its_machines_is_never_skipped():
    bench = Bench(*(job(name, queue_timeout=60, on_no_capacity="skip") for name in ("pulling", "just-in-time")))
    bench.feed(facts.Placed(bench.attempt("pulling"), ("n1",)))

    bench.wait(60)
    assert bench.asked(steps.Cancel) == ["just-in-time"]
    bench.start("just-in-time")
    bench.gone("just-in-time", "cancelled")

    assert bench.submitted == ["just-in-time"]


def test_after_a_resume_the_scheduler_speaks_before_a_time_out_does():
    bench = Bench(job("a", queue_timeout=60))
    bench.now += 3600

    bench.resume()
    bench.start("a")
    bench.wait(60)

    assert bench["a"].attempts[0].stop is None
