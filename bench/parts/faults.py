"""Each fault strikes all the tools at once, on the same cluster."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from bench import lab
from bench.context import Bench
from bench.processes import note, wait_until
from bench.tables import result, table
from bench.tools import Outrider, ReFrame, Submitit
from bench.trials import Kind, Score, Trial

_SOUND: Sequence[Kind] = ("sound",) * 6
_MIXED: Sequence[Kind] = ("nccl-once", "assertion", "assertion-then-nccl") * 2
_OUTAGE = 25  # seconds; Slurm's commands give up after 9 to 20
_ORPHAN_GRACE = 10
_TIME_TO_FINISH = 240


def _start(trials: Sequence[Trial]) -> None:
    for trial in trials:
        trial.start()


def _get_running(trials: Sequence[Trial]) -> None:
    _start(trials)
    wait_until(lambda: all(trial.all_running() for trial in trials), "all jobs to run", every=0.5)


def _kill_runners(trials: Sequence[Trial]) -> None:
    _get_running(trials)
    for trial in trials:
        trial.runner.kill()


def _kill_and_restart(trials: Sequence[Trial]) -> None:
    _kill_runners(trials)
    _start(trials)
    time.sleep(5)  # so that they come back to jobs that still run


def _kill_for_good(trials: Sequence[Trial]) -> None:
    _kill_runners(trials)
    time.sleep(2 * _ORPHAN_GRACE)


def _crash_node(trials: Sequence[Trial]) -> None:
    with lab.only_node("n1"):
        _get_running(trials)
    lab.crash("n1", [mark.pid for trial in trials for mark in trial.marks("start")])
    for trial in trials:
        trial.mark_all_as_struck()


def _outage_as_jobs_end(trials: Sequence[Trial]) -> None:
    _get_running(trials)
    with lab.controller_stopped():
        time.sleep(2)
        for trial in trials:
            trial.let_jobs_end()
        time.sleep(_OUTAGE - 2)


def _outage_at_submit(trials: Sequence[Trial]) -> None:
    with lab.controller_frozen():
        _start(trials)
        time.sleep(_OUTAGE)
    time.sleep(3)  # it now reads the submits that had timed out


@dataclass(frozen=True)
class Fault:
    title: str
    strike: Callable[[Sequence[Trial]], None]
    kinds: Sequence[Kind] = _SOUND
    abandoned: bool = False  # nobody comes back for the results, so only orphans count


_FAULTS = [
    Fault("Runner killed, then started again", _kill_and_restart),
    Fault("Runner killed for good", _kill_for_good, abandoned=True),
    Fault("Node down", _crash_node),
    Fault("Controller down while jobs end", _outage_as_jobs_end),
    Fault("Controller frozen at the submit", _outage_at_submit),
    Fault("NCCL errors beside assertions", _get_running, _MIXED),
]


def compare(bench: Bench) -> str:
    scores = {fault.title: _run(bench, fault) for fault in _FAULTS}
    rows = [
        [title, *map(_cell, by_tool.values()), result(not any(by_tool["Outrider"]), judged=True)]
        for title, by_tool in scores.items()
    ]
    head = ["Fault", *scores[_FAULTS[0].title], "Target: none for Outrider"]
    return f"{table(head, rows)}\n\nJobs lost / doubled / orphaned / wrongly judged, of {len(_SOUND)}. {lab.version()}."


def _run(bench: Bench, fault: Fault) -> dict[str, Score]:
    grace = [f"--set=orphan_grace={_ORPHAN_GRACE}s"] if fault.abandoned else []
    tools = [Outrider(bench, "--cluster=slurm", *grace), Submitit(bench), ReFrame(bench), ReFrame(bench, retries=3)]
    with lab.cluster(), ExitStack() as stack:
        trials = [Trial(tool, fault.kinds, bench.folder(), stack) for tool in tools]
        fault.strike(trials)
        _see_through(trials)
        lab.wait_for_empty_queue()
    scores = {
        trial.tool.name: Score(None, None, trial.score().orphaned, None) if fault.abandoned else trial.score()
        for trial in trials
    }
    note(f"{fault.title}: {', '.join(f'{name} {_cell(score)}' for name, score in scores.items())}")
    return scores


def _see_through(trials: Sequence[Trial]) -> None:
    """Count each tool's orphans as soon as it has gone, and before its jobs may end."""
    deadline = time.monotonic() + _TIME_TO_FINISH
    while watched := [trial for trial in trials if trial.orphans is None]:
        for trial in watched:
            if trial.runner.alive and time.monotonic() > deadline:
                note(f"{trial.tool.name} has not finished after {_TIME_TO_FINISH} s, and is killed")
                trial.runner.kill()
            if not trial.runner.alive:
                trial.count_orphans()
            trial.let_jobs_end()
        time.sleep(0.1)


def _cell(score: Score) -> str:
    return " / ".join("–" if count is None else f"**{count}**" if count else "0" for count in score)
