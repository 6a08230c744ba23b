from outrider.model import facts, records, steps
from outrider.model.records import Halting, Judgement, Planned
from tests.core.bench import ECC, Bench, job

BUG = Judgement("user", "assertion", "A test failed.")


def test_a_group_is_one_barrier_and_opens_at_the_last_exit_record():
    bench = Bench(job("unit[0]"), job("unit[1]"), job("train", needs=("unit",)))
    bench.succeed("unit[0]")
    assert bench.submitted == []

    bench.succeed("unit[1]")

    assert bench.submitted == ["train"]


def test_a_failure_skips_a_long_chain_of_needs_but_not_what_comes_after():
    chain = [job(f"j{index}", needs=(f"j{index - 1}",)) for index in range(1, 3000)]
    bench = Bench(job("j0"), *chain, job("cleanup", after=("j2999",)))

    bench.fail("j0", BUG)

    assert bench.state.counts["skipped"] == 2999
    assert bench["j1"].reason == "needs j0, which failed"
    assert bench.submitted == ["cleanup"]


def test_a_server_starts_first_and_passes_when_its_client_ends():
    bench = Bench(job("server", stop_after=("client",)), job("client", after_start=("server",)))
    bench.start("server")
    assert bench.submitted == ["client"]

    bench.succeed("client")
    assert bench.asked(steps.Cancel) == ["server"]
    bench.finish("server", code=143, stopped="asked")
    bench.gone("server", "cancelled")

    assert bench.commands[-1] == steps.Judge(bench.attempt("server"), cut_short=True)


def test_a_server_that_had_crashed_is_judged_although_we_asked_it_to_stop():
    bench = Bench(job("server", stop_after=("client",)), job("client"))
    bench.start("server")
    bench.succeed("client")

    bench.finish("server", code=1)
    bench.gone("server")

    assert bench.commands[-1] == steps.Judge(bench.attempt("server"), cut_short=False)


def test_servers_leave_a_seat_for_their_clients():
    pairs = [(job(f"s{n}", stop_after=(f"c{n}",)), job(f"c{n}", after_start=(f"s{n}",))) for n in range(2)]
    bench = Bench(*pairs[0], *pairs[1], max_parallel=2)
    assert bench.submitted == ["s0"]

    bench.start("s0")

    assert bench.submitted == ["c0"]


def test_a_delay_counts_from_its_dependencies_and_survives_a_resume():
    bench = Bench(job("a"), job("b", needs=("a",), delay=10))
    bench.wait(100)
    bench.succeed("a")
    bench.wait(6)
    bench.resume()
    assert bench.submitted == []

    bench.wait(4)

    assert bench.submitted == ["b"]


def test_the_users_limit_replaces_the_back_ends_own():
    jobs = [job(f"j[{index}]") for index in range(5)]

    assert len(Bench(*jobs, default_parallel=2).submitted) == 2
    assert len(Bench(*jobs, default_parallel=2, max_parallel=4).submitted) == 4


def test_a_full_queue_is_waited_out_a_few_jobs_at_a_time():
    bench = Bench(*[job(f"j[{index}]") for index in range(500)])

    bench.feed(*[facts.Deferred(name, "QOSMaxSubmitJobPerUserLimit") for name in bench.state.live])
    assert (bench.submitted, bench.state.attempts) == ([], {})
    bench.wait(1)

    assert len(bench.submitted) == 16
    assert bench.submitted == [f"j[{index}]" for index in range(16)]


def test_submits_that_keep_failing_end_as_the_infrastructures_fault():
    bench = Bench(job("a"), job("b"))

    while bench.state.exit_code is None:
        bench.feed(*[facts.Deferred(name, "connect failure", outage=True) for name in bench.state.live])
        bench.wait(15)

    assert 900 <= bench.now <= 945
    assert bench["b"].reason == "could not be submitted for 15m: connect failure"
    assert bench.state.exit_code == 75


def test_max_failures_cancels_the_rest_without_hiding_whose_fault_it_was():
    for judgement, exit_code in ((BUG, 1), (ECC, 75)):
        bench = Bench(job("a", retries=0), job("b"), job("c"), max_failures=1, max_parallel=2)
        bench.fail("a", judgement)
        bench.gone("b", "cancelled")
        if bench.state.live:
            bench.gone("c", "cancelled")

        assert [bench[name].outcome for name in "bc"] == ["cancelled", "cancelled"]
        assert bench.state.exit_code == exit_code


def test_a_signal_cancels_all_at_once_repeats_that_and_names_what_stays():
    bench = Bench(job("a"), job("b"))
    bench.feed(Halting("signal", 15))
    assert bench.asked(steps.Cancel) == ["a", "b"]
    bench.gone("a", "cancelled")

    bench.wait(20)
    assert bench.asked(steps.Cancel) == ["b"]
    bench.wait(300)

    assert (bench["b"].outcome, bench["b"].attempts[0].stuck, bench.state.exit_code) == ("errored", True, 143)


def test_the_guards_stop_spends_no_retry():
    bench = Bench(job("a", retries=0))
    bench.start("a")
    bench.feed(records.Halting("orphaned"))
    bench.gone("a", "cancelled")
    assert (bench.core.at_rest, bench.state.exit_code) == (True, None)

    bench.resume()

    assert bench.submitted == ["a"]


def test_failures_that_a_rerun_leaves_alone_do_not_count_towards_its_max_failures():
    bench = Bench(job("left"), job("a"), job("b"), max_failures=1)
    bench.fail("left", BUG)
    for name in "ab":
        bench.gone(name, "cancelled")

    bench.state.apply(Planned(bench.state.run_id, bench.state.plan, again=("a", "b")), bench.now)
    bench.resume()
    for name in "ab":
        bench.succeed(name)

    assert (bench.state.halting, bench["b"].outcome) == (None, "passed")
