"""What is running and why the rest waits, kept up to date record by record so that a frame never scans the jobs."""

from outrider.model import records
from outrider.model.records import Entry
from outrider.model.state import JobState, RunState

_NO_REASON = {"queued": "in the scheduler's queue", "waiting": "for other jobs, or for a turn"}


class Activity:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self.running: dict[str, JobState] = {}  # or ending; the oldest first
        self.waiting: dict[tuple[str, str], dict[str, None]] = {}  # the names of the jobs, by phase and reason
        self._filed_under: dict[str, tuple[str, str]] = {}
        self._file_all()

    def on_entry(self, entry: Entry) -> None:
        for record in entry.records:
            if isinstance(record, records.Planned):
                self._file_all()
            elif job := job_of(self._state, record):
                self._file(job)
            elif isinstance(attempt := getattr(record, "attempt", None), str):
                self._refile_owner_of(attempt)
            if isinstance(record, records.Submitting):
                self._remember(record.job)

    def _file_all(self) -> None:
        self._doubtful: dict[str, str] = {name: attempt.job for name, attempt in self._state.live.items()}
        for job in self._state.jobs.values():
            self._file(job)

    def _remember(self, name: str) -> None:
        """A submit that is deferred leaves no attempt behind by which to find its job."""
        if attempts := self._state.jobs[name].attempts:
            self._doubtful[attempts[-1].name] = name

    def _refile_owner_of(self, attempt: str) -> None:
        if name := self._doubtful.pop(attempt, None):
            self._file(self._state.jobs[name])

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


def job_of(state: RunState, record: records.Record) -> JobState | None:
    if isinstance(record, records.Held | records.Submitting | records.Concluded):
        return state.jobs[record.job]
    attempt = state.attempts.get(getattr(record, "attempt", ""))
    return state.jobs[attempt.job] if attempt else None
