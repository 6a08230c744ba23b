"""One tool under one fault, scored by what its jobs wrote and what squeue shows."""

import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, NamedTuple

from bench import lab
from bench.processes import BenchError, Process
from bench.tools import Batch, Tool

Kind = Literal["sound", "nccl-once", "assertion", "assertion-then-nccl"]

_JOB = Path(__file__).with_name("fault_job.sh")


class Mark(NamedTuple):
    what: str  # "start", then "done", "bug" or "fault"
    job: int
    slurm_id: str
    pid: int


class Score(NamedTuple):
    """Counts of jobs. None: the trial cannot tell."""

    lost: int | None
    doubled: int | None
    orphaned: int
    wrongly_judged: int | None


class Trial:
    def __init__(self, tool: Tool, kinds: Sequence[Kind], folder: Path, stack: ExitStack) -> None:
        self.tool = tool
        self.orphans: int | None = None
        self._kinds, self._folder, self._stack = kinds, folder, stack
        self._marks = folder / "marks"
        self._marks.touch()
        for index, kind in enumerate(kinds):
            (folder / f"{index}.kind").write_text(kind)
        batch = Batch(f"sh {shlex.join([str(_JOB), str(folder)])} {{index}}", len(kinds))
        self._command = tool.command(batch, folder)

    def start(self) -> None:
        self.runner = self._stack.enter_context(Process(self._command))

    def all_running(self) -> bool:
        if not self.runner.alive:
            raise BenchError(f"{self.tool.name} ended before the fault; see {self._command.output}")
        return len(self.marks("start")) == len(self._kinds) == len(lab.jobs("RUNNING", under=self._folder))

    def let_jobs_end(self) -> None:
        (self._folder / "gate").touch()

    def marks(self, *wanted: str) -> list[Mark]:
        rows = map(str.split, self._marks.read_text().splitlines())
        return [Mark(what, int(job), slurm_id, int(pid)) for what, job, slurm_id, pid in rows if what in wanted]

    def mark_all_as_struck(self) -> None:
        lines = [f"fault {mark.job} {mark.slurm_id} {mark.pid}\n" for mark in self.marks("start")]
        with self._marks.open("a") as marks:
            marks.writelines(lines)

    def count_orphans(self) -> None:
        """Slurm shows a job as running for a moment after its work has ended, and that is no orphan."""
        running, pending = lab.jobs("RUNNING", under=self._folder), lab.jobs("PENDING", under=self._folder)
        working = Counter(mark.slurm_id for mark in self.marks("start"))
        working.subtract(mark.slurm_id for mark in self.marks("done", "bug", "fault"))
        self.orphans = len(pending) + sum(working.get(job, 1) > 0 for job in running)

    def score(self) -> Score:
        assert self.orphans is not None
        jobs, verdicts = range(len(self._kinds)), self.tool.verdicts(self._folder)
        starts, faults, done, bugs = (
            Counter(mark.job for mark in self.marks(what)) for what in ("start", "fault", "done", "bug")
        )
        broken = {job for job in jobs if self._kinds[job].startswith("assertion")}
        right = [
            verdicts.get(job) is False if job in broken else verdicts.get(job) is True and job in done for job in jobs
        ]
        return Score(
            lost=sum(job not in done and job not in bugs for job in jobs),
            doubled=sum(starts[job] > 1 + faults[job] for job in jobs),
            orphaned=self.orphans,
            wrongly_judged=right.count(False),
        )
