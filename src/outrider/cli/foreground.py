"""Driving a run from a terminal or a CI job: the live view, signals and the closing summary."""

import asyncio
import gc
import shlex
import signal
import sys
import time
from pathlib import Path

import click

from outrider.cli.following import LogStream
from outrider.model.errors import EXIT_INFRA
from outrider.model.records import Entry, Halting
from outrider.model.state import RunState
from outrider.model.steps import GiveUp
from outrider.reports.live import open_view
from outrider.runner.loop import Runner
from outrider.runner.tenure import Tenure

_SAME_INTERRUPT = 1.0  # a process group and its wrapper may each deliver one Ctrl-C


def drive(tenure: Tenure, *, detach: bool = False, stream: bool = False) -> int:
    """See the run through, and return its exit status. With `stream`, its one job's output is shown as it comes."""
    with tenure:
        state, folder = tenure.state, tenure.folder
        if state.exit_code is None and detach:
            from outrider.runner.detached import hand_over

            hand_over(tenure)
            click.echo(folder)
            click.echo(f"Running in the background. Use `outrider status|wait|cancel {quoted(folder)}`.", err=True)
            return 0
        if state.exit_code is None:
            gc.freeze()  # the plan lives as long as we do, and may be huge
            display = _Display(state, folder, stream)
            try:
                asyncio.run(_run(Runner(tenure, display), display, state))
            finally:
                display.close()
    return conclude(state, folder, streamed=stream)


def conclude(state: RunState, folder: Path, *, streamed: bool = False) -> int:
    from outrider.reports.summary import print_status, print_summary

    if state.exit_code is None:
        print_status(state, folder, sys.stdout)
        return EXIT_INFRA
    if not (streamed and state.counts["passed"]):
        print_summary(state, folder, sys.stderr if streamed else sys.stdout, logs=not streamed)
    return state.exit_code


def quoted(folder: Path) -> str:
    return shlex.quote(str(folder))


class _Display:
    def __init__(self, state: RunState, folder: Path, stream: bool) -> None:
        self._view = open_view(state, sys.stderr if stream else sys.stdout, quiet=stream)
        self._log = LogStream(folder) if stream else None
        self._job = next(iter(state.jobs.values()))
        self.warn = self._view.warn

    def on_entry(self, entry: Entry) -> None:
        self._copy_output()
        self._view.on_entry(entry)

    def refresh(self) -> None:
        self._copy_output()
        self._view.refresh()

    def close(self) -> None:
        self._copy_output()
        self._view.close()

    def _copy_output(self) -> None:
        try:
            if self._log:
                self._log.catch_up(self._job.recent_attempts)
        except OSError:  # the reader has gone, which is no reason to drop the job
            self._log = None


async def _run(runner: Runner, display: _Display, state: RunState) -> None:
    interrupted_at: float | None = None

    def on_signal(number: int) -> None:
        nonlocal interrupted_at
        if interrupted_at is None:
            interrupted_at = time.monotonic()
            runner.post(Halting("signal", number))
            if number == signal.SIGINT and sys.stdout.isatty():
                display.warn("press Ctrl-C again to leave before the jobs are gone")
        elif number == signal.SIGINT and time.monotonic() - interrupted_at > _SAME_INTERRUPT:
            runner.post(GiveUp())

    if not state.detached:  # only `cancel` cancels a detached run, whoever has resumed it
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, on_signal, int(number))
    await runner.run()
