"""What the pytest plugin tells about a run: its waits, its retries, and whether it lacked capacity."""

from collections.abc import Iterator
from pathlib import Path

from outrider.journal import read_state
from outrider.model.durations import format_duration
from outrider.model.state import JobState, RunState

_MOST_NOTES = 10


def notes_on(folder: Path) -> tuple[list[str], str | None]:
    """Lines for the summary, and the reason of the first job that was skipped for capacity."""
    state = read_state(Path(folder))
    notes = [f"{name} {note}" for name, job in state.jobs.items() for note in _notes(job, state)]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more; see `outrider status {folder}`"]
    starved = (
        f"{name}: {job.reason}"
        for name, job in state.jobs.items()
        if job.outcome == "skipped" and (job.reason or "").startswith("no capacity")
    )
    return notes, next(starved, None)


def _notes(job: JobState, state: RunState) -> Iterator[str]:
    end = job.concluded or state.updated
    if job.job.pool and not (job.job.needs or job.job.after or job.job.after_start):
        waited = (job.attempts[0].submitted if job.attempts else end) - state.began - job.job.delay
        if waited >= 1:
            yield f"waited {format_duration(waited)} for a slot in {job.job.pool}"
    queued = sum((attempt.placed or attempt.ended or end) - attempt.submitted for attempt in job.attempts)
    if queued >= 1:
        yield f"waited {format_duration(queued)} for machines"
    if retried := job.attempts[:-1]:
        causes = [(attempt.judgement and attempt.judgement.cause) or "no cause given" for attempt in retried]
        times = "once" if len(retried) == 1 else f"{len(retried)} times"
        yield f"was retried {times} ({', '.join(dict.fromkeys(causes))})"
