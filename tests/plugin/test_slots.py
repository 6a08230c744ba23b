from itertools import accumulate
from xml.etree import ElementTree

import pytest

from outrider.api.slots import slot
from tests.pools.helpers import held
from tests.support import wait_until

TRACKS = """
    @pytest.mark.outrider_pool("p", size=1)
    @pytest.mark.parametrize("job", ["passes", "starves", "fails", "loses-a-node"])
    def test_job(outrider_slot, job):
        outrider_slot.track("toy", job).wait(queue_timeout=0)
"""


def test_unused_it_imports_nothing_and_says_nothing(suite):
    source = """
        import sys
        def test_modules():
            assert {name for name in sys.modules if name.startswith(("outrider.", "msgspec"))} == {
                "outrider.pytest_plugin"
            }
    """
    result = suite(source, "-q", apart=True)
    result.assert_outcomes(passed=1)
    assert "outrider" not in result.stdout.str()


def test_the_mark_alone_holds_the_slot_around_the_test_and_its_fixtures(suite):
    source = """
        from tests.pools.helpers import held

        @pytest.fixture(autouse=True)
        def around():
            before = held()
            yield
            assert held() == before

        @pytest.mark.parametrize("holders", [pytest.param(1, marks=pytest.mark.outrider_pool("p", size=1)), 0])
        def test_it(holders):
            assert held() == ["test_suite.py::test_it[1]"] * holders
    """
    suite(source).assert_outcomes(passed=2)


def test_outcomes_follow_whose_fault_it_is(suite, toy, tmp_path):
    toy.end("passes", exit_code=0)
    toy.put("starves", "queued", reason="waiting for capacity")
    toy.end("fails", exit_code=1, detail="loss is NaN")
    toy.end("loses-a-node", "node-failure")
    result = suite(TRACKS, "-ra", f"--junitxml={tmp_path}/junit.xml")
    result.assert_outcomes(passed=1, skipped=1, failed=1, errors=1)
    result.stdout.fnmatch_lines(["*loss is NaN*", "SKIPPED*test_suite.py:*no capacity*waiting for capacity*"])
    cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    assert [[child.tag for child in case] for case in cases] == [[], ["skipped"], ["failure"], ["error"]]
    assert toy.phase("starves") == "gone"


@pytest.mark.system
def test_a_slot_time_out_skips_or_errs_and_the_summary_tells_the_wait(suite):
    source = """
        @pytest.mark.outrider_pool("p", timeout="1s")
        def test_skips(): pass

        @pytest.mark.outrider_pool("p", timeout=0, on_no_capacity="error")
        def test_errs(): pass
    """
    with slot("p", size=1, label="nightly"):
        result = suite(source, "-rs")
    result.assert_outcomes(skipped=1, errors=1)
    result.stdout.fnmatch_lines(["*= outrider =*", "*test_skips: waited *s for a slot in p", "SKIPPED*by nightly*"])


def test_misuse_is_an_error_that_says_what_to_do(suite):
    source = """
        def test_unmarked(outrider_slot): pass

        @pytest.mark.outrider_pool("a", size=1)
        @pytest.mark.outrider_pool("b", size=1)
        def test_two(): pass

        @pytest.mark.outrider_pool("a", size=1, on_no_capacity="fail")
        def test_policy(): pass

        @pytest.mark.outrider_pool("a", unit=1)
        def test_misspelt(): pass
    """
    result = suite(source)
    result.assert_outcomes(errors=4)
    result.stdout.no_fnmatch_line("*def _slot_for*")
    result.stdout.fnmatch_lines(["E*needs a mark*", "E*one outrider_pool mark*", "E*not 'fail'", "E*'unit'; write*"])


@pytest.mark.system
def test_four_workers_never_exceed_the_pool(suite, tmp_path, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    source = """
        import time
        from tests.pools.helpers import ledger
        from tests.support import wait_until

        def note(units):
            with open(os.environ["LOG"], "a") as log:
                print(units, file=log)

        @pytest.mark.outrider_pool("p", units=4, size=11)
        @pytest.mark.parametrize("number", range(12))
        def test_job(number):
            note(4)
            if number == 0:  # until all the others have had their chance to barge in
                wait_until(lambda: len(ledger().tickets) == 4)
            time.sleep(0.2)
            note(-4)
    """
    suite(source, "-p", "xdist.plugin", "-n", "4", apart=True).assert_outcomes(passed=12)
    assert max(accumulate(map(int, (tmp_path / "log").read_text().split()))) == 8


@pytest.mark.system
def test_a_killed_worker_leaves_no_job_and_outcomes_survive_the_trip_from_workers(suite, toy):
    toy.put("abandoned")
    toy.put("starves", "queued")
    toy.end("passes", exit_code=0)
    toy.end("fails", exit_code=1)
    toy.end("loses-a-node", "node-failure")
    source = """
    @pytest.mark.outrider_pool("alone", size=1)
    def test_killed(outrider_slot):
        outrider_slot.track("toy", "abandoned")
        os.kill(os.getpid(), 9)
    """
    result = suite(TRACKS + source, "-p", "xdist.plugin", "-n", "2", apart=True)
    result.assert_outcomes(passed=1, skipped=1, failed=2, errors=1)
    wait_until(lambda: not held("alone"))
    assert toy.phase("abandoned") == "gone"
