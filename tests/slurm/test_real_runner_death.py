"""On the real cluster: no orphans, nothing lost, nothing twice."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from outrider.journal import journal_size
from outrider.node.processes import all_pids, read_proc
from tests.support import is_alive, outrider, results, wait_until, write_scenario

pytestmark = pytest.mark.slurm

CROWD = """
    orphan_grace = "2s"
    lease_margin = "6s"
    [jobs.crowd]
    command = 'echo $$ >> pids; exec sleep 600'
    gpus = 4
    repeat = 12
"""


def start_crowd(lab, background, tmp_path):
    """Eight running, four queued."""
    runner = background("run", write_scenario(tmp_path, CROWD), "--out", tmp_path / "run")
    wait_until(lambda: Path("pids").exists() and len(Path("pids").read_text().split()) == 8)
    assert len(lab.jobs("PENDING")) == 4
    return runner


def guards_of(run_folder):
    lines = {pid: read_proc(pid, "cmdline") for pid in all_pids()}
    return [pid for pid, line in lines.items() if b"guard" in line and os.fsencode(run_folder) in line]


def assert_none_left(lab):
    wait_until(lambda: not lab.jobs(), 90, "an empty queue")
    pids = Path("pids").read_text().split()
    assert len(pids) == 8
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cancels_all_jobs_before_the_runner_exits(lab, background, tmp_path, number):
    runner = start_crowd(lab, background, tmp_path)
    os.killpg(runner.pid, number)

    assert runner.wait(90) == 128 + number
    assert not lab.jobs()
    assert_none_left(lab)
    assert (tmp_path / "run/debug.log").read_text().count("outrider.slurm: scancel") == 1


def test_the_guard_cancels_all_jobs_of_a_killed_runner(lab, background, tmp_path):
    os.killpg(start_crowd(lab, background, tmp_path).pid, signal.SIGKILL)

    assert_none_left(lab)
    wait_until(lambda: not guards_of(tmp_path / "run"), what="the guard's end")
    assert "outrider.slurm: scancel" in (tmp_path / "run/debug.log").read_text()


def test_the_lease_ends_all_jobs_when_runner_and_guard_die_together(lab, background, tmp_path):
    runner = start_crowd(lab, background, tmp_path)
    (guard,) = guards_of(tmp_path / "run")
    os.kill(guard, signal.SIGKILL)
    os.killpg(runner.pid, signal.SIGKILL)

    assert_none_left(lab)
    logs = [path.read_text() for path in tmp_path.glob("run/jobs/*/1/output.log")]
    assert sum("stopping the job, because its runner is gone" in log for log in logs) == 8
    assert sum("not started" in log for log in logs) == 4


def test_a_run_killed_at_20_random_moments_runs_each_job_once(lab, background, tmp_path):
    stages = [f"[jobs.s{stage}]\nrepeat = 2\nneeds = ['s{stage - 1}']" for stage in range(1, 24)]
    scenario = write_scenario(
        tmp_path,
        "\n".join(
            [
                "[defaults]\ncommand = 'echo \"$OUTRIDER_JOB\" >> ran; sleep 0.2'",
                "[jobs.s0]\nrepeat = 3",
                *stages,
                "[jobs.last]\nneeds = ['s23']",
                "command = 'echo last >> ran; until [ -e go ]; do sleep 0.1; done'",
            ]
        ),
    )
    folder, chance = tmp_path / "run", random.Random(7)
    for kills in range(20):
        runner = background(*(("resume", folder) if kills else ("run", scenario, "--out", folder)))
        wait_until(lambda kills=kills: journal_size(folder)[0] > kills and (folder / "slurm").exists())
        time.sleep(chance.choice([0.05, 0.2, 1.0]) * chance.random())  # most of a runner's work comes first
        assert runner.poll() is None, runner.stdout.read()
        os.killpg(runner.pid, signal.SIGKILL)
        runner.wait()
    (tmp_path / "go").touch()
    outrider("resume", folder, status=0)

    jobs = results(folder)
    assert [(job["outcome"], len(job["attempts"])) for job in jobs.values()] == [("passed", 1)] * 50
    ran = (tmp_path / "ran").read_text().split()
    assert sorted(ran) == sorted(jobs)
    assert [name.partition("[")[0] for name in ran] == [name.partition("[")[0] for name in jobs]


def test_gc_finds_a_dead_runs_jobs_by_their_comment_and_spares_others(lab, background, tmp_path, monkeypatch):
    scenario = write_scenario(tmp_path, "orphan_grace = 'never'\n[jobs.left]\ncommand = 'sleep 600'\nrepeat = 2")
    runner = background("run", scenario, "--out", "the run")
    wait_until(lambda: len(lab.jobs("RUNNING")) == 2)
    os.killpg(runner.pid, signal.SIGKILL)
    runner.wait()
    bystander = lab.run("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 600").strip()
    monkeypatch.setenv("OUTRIDER_STATE_DIR", str(tmp_path / "a state that knows no run"))

    assert str(tmp_path / "the run") in outrider("gc", "--cluster", "slurm").stdout
    outrider("gc", "--cluster", "slurm", "--cancel", status=0)
    wait_until(lambda: lab.jobs() == [bystander])
