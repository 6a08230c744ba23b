"""What is running and why the rest waits, kept up to date record by record so that a frame never scans the jobs."""

from collections.abc import Iterable

from outrider.model import records
from outrider.model.records import Entry, Record
from outrider.model.state import JobState, RunState

_NO_REASON = {"queued": "in the scheduler's queue", "waiting": "for other jobs, or for a turn"}


class Activity:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self.running: dict[str, JobState] = {}  # or ending; the oldest first
        self.waiting: dict[tuple[str, str], dict[str, None]] = {}  # the names of the jobs, by phase and reason
        self._filed_under: dict[str, tuple[str, str]] = {}
        self._owners = {name: attempt.job for name, attempt in state.live.items()}
        for job in state.jobs.values():
            self._file(job)

    def on_entry(self, entry: Entry) -> None:
        for record in entry.records:
            for job in self._touched_by(record):
                self._file(job)

    def _touched_by(self, record: Record) -> Iterable[JobState]:
        jobs = self._state.jobs
        if isinstance(record, records.Planned):
            return jobs.values()
        if isinstance(record, records.Submitting) and (attempts := jobs[record.job].attempts):
            self._owners[attempts[-1].name] = record.job  # the state forgets an attempt that is deferred
        name = getattr(record, "job", None) or self._owners.get(getattr(record, "attempt", ""))
        return [jobs[name]] if name else []

    def _file(self, job: JobState) -> None:
        name = job.job.name
        if job.phase in ("running", "ending"):
            self.running[name] = job
        else:
            self.running.pop(name, None)
        wait = (job.phase, job.waiting_for or _NO_REASON[job.phase]) if job.phase in _NO_REASON else None
        before = self._filed_under.get(name)
        if wait == before:
            return
        if before:
            del self._filed_under[name], self.waiting[before][name]
            if not self.waiting[before]:
                del self.waiting[before]
        if wait:
            self._filed_under[name] = wait
            self.waiting.setdefault(wait, {})[name] = None
