"""Real runs on the local back end, sharing a pool with others."""

import os
import signal
from itertools import accumulate

import pytest

from outrider.api.slots import slot
from tests.pools.helpers import held, ledger, line, running
from tests.support import OUTRIDER, is_alive, outrider, results, wait_until, write_scenario

pytestmark = pytest.mark.system

POOL = '[pools.p]\nsize = 3\n[defaults]\npool = "p"\n'


def test_two_runs_together_stay_within_the_pool(tmp_path):
    jobs = '[jobs.j]\ncommand = "echo 1 >> log; sleep 0.2; echo -1 >> log"\nrepeat = 12'
    run = [*OUTRIDER, "run", write_scenario(tmp_path, POOL + jobs), "--out"]
    with running([*run, tmp_path / "a"]) as first, running([*run, tmp_path / "b"]) as second:
        outputs = [process.communicate()[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), outputs
    counts = list(accumulate(map(int, (tmp_path / "log").read_text().split())))
    assert (len(counts), ledger().tickets) == (48, ())
    assert max(counts) <= 3


def test_a_conflicting_size_is_bad_input(tmp_path):
    scenario = write_scenario(tmp_path, POOL + '[jobs.j]\ncommand = "true"')
    with slot("p", size=2):
        assert "size 2, not 3" in outrider("run", scenario, "--out", tmp_path / "run", status=2).stderr


def test_more_servers_than_the_pool_has_room_for_take_turns(tmp_path):
    pairs = "".join(
        f'[jobs.server{n}]\ncommand = "sleep 600"\nstop_after = ["client{n}"]\n'
        f'[jobs.client{n}]\ncommand = "true"\nafter_start = ["server{n}"]\n'
        for n in range(4)
    )
    outrider("run", write_scenario(tmp_path, POOL + pairs), "--out", tmp_path / "run", status=0)


def test_a_killed_runs_job_keeps_its_slot_and_is_adopted_with_it(tmp_path):
    jobs = '[jobs.j]\ncommand = "echo $$ > pid; until [ -e go ]; do sleep 0.05; done"\npool_units = 3'
    scenario, pid = write_scenario(tmp_path, POOL + jobs), tmp_path / "pid"
    with running([*OUTRIDER, "run", scenario, "--out", tmp_path / "run"]) as runner:
        try:
            wait_until(lambda: pid.exists() and pid.read_text() and ledger().held[0].jobs[0].id)
            os.kill(runner.pid, signal.SIGKILL)
            runner.wait()
            assert "dead, but" in outrider("slot", "p", "--timeout", "2s", "--", "true", status=75).stderr
            assert is_alive(pid.read_text())
            with running([*OUTRIDER, "resume", tmp_path / "run"]) as heir:
                wait_until(lambda: ledger().holders[ledger().held[0].holder].process.pid == heir.pid)
                (tmp_path / "go").touch()
                assert heir.wait() == 0
        finally:
            (tmp_path / "go").touch()
    assert (len(results(tmp_path / "run")["j"]["attempts"]), held(), line()) == (1, [], [])
