"""What a finished run gives back to Python."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from outrider.api.errors import JobFailed, NoCapacity
from outrider.model.errors import EXIT_INFRA, InfraError
from outrider.model.plan import Outcome, Verdict
from outrider.model.records import Judgement
from outrider.model.state import OUTPUTS_FOLDER, AttemptState, JobState, RunState
from outrider.reports import digest

_JOBS_IN_AN_ERROR = 5
_LOG_LINES = 30


@dataclass(frozen=True)
class AttemptResult:
    id: str
    nodes: tuple[str, ...]
    exit_code: int | None
    verdict: Verdict | None
    cause: str | None
    evidence: str | None
    log: Path
    output_dir: Path
    submitted: datetime
    started: datetime | None
    ended: datetime | None


@dataclass(frozen=True)
class JobResult:
    name: str
    outcome: Outcome
    reason: str | None
    metrics: Mapping[str, float]
    attempts: tuple[AttemptResult, ...]


class Result(Mapping[str, JobResult]):
    """The jobs of a finished run, by name."""

    def __init__(self, state: RunState, folder: Path) -> None:
        assert state.exit_code is not None
        self._state = state
        self.folder = folder
        """The run folder."""
        self.exit_code = state.exit_code
        """What `outrider run` would exit with."""

    def __getitem__(self, name: str) -> JobResult:
        job = self._state.jobs[name]
        assert job.outcome is not None
        attempts = tuple(self._attempt(attempt, attempt.id) for attempt in job.attempts if attempt.id is not None)
        return JobResult(name, job.outcome, job.reason, job.metrics, attempts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.jobs)

    def __len__(self) -> int:
        return len(self._state.jobs)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self._state.counts.items() if count)
        return f"<Result of {self.folder}: {counts}>"

    def raise_for_outcome(self) -> None:
        """Raise `JobFailed` if a job failed or was cancelled, and `InfraError` if only the infrastructure did."""
        __tracebackhide__ = True
        if not self.exit_code:
            return
        jobs = self._state.jobs.values()
        worst_first = [job for outcome in ("failed", "errored", "cancelled") for job in jobs if job.outcome == outcome]
        accounts = [self._account(job) for job in worst_first[:_JOBS_IN_AN_ERROR]]
        if len(worst_first) > _JOBS_IN_AN_ERROR:
            accounts.append(f"and {len(worst_first) - _JOBS_IN_AN_ERROR:,} more; see {self.folder}")
        message = "\n".join(accounts) or "the run was interrupted"
        if self.exit_code != EXIT_INFRA:
            raise JobFailed(message)
        starved = all((job.reason or "").startswith("no capacity") for job in jobs if job.outcome == "errored")
        raise (NoCapacity if starved else InfraError)(message)

    def _account(self, job: JobState) -> str:
        lines = [f"{job.job.name} {job.outcome}: {job.reason}"]
        last = job.attempts[-1] if job.attempts else None
        if last and (tail := digest.setback(job, last).log_tail(self.folder, _LOG_LINES)):
            lines += [f"  log: {self.folder / last.log}", *(f"  | {line}" for line in tail)]
        return "\n".join(lines)

    def _attempt(self, attempt: AttemptState, scheduler_id: str) -> AttemptResult:
        judgement = attempt.judgement or Judgement()
        return AttemptResult(
            id=scheduler_id,
            nodes=attempt.nodes,
            exit_code=attempt.exit_code,
            verdict=judgement.verdict,
            cause=judgement.cause,
            evidence=judgement.evidence or None,
            log=self.folder / attempt.log,
            output_dir=self.folder / attempt.folder / OUTPUTS_FOLDER,
            submitted=datetime.fromtimestamp(attempt.submitted, UTC),
            started=None if attempt.started is None else datetime.fromtimestamp(attempt.started, UTC),
            ended=None if attempt.ended is None else datetime.fromtimestamp(attempt.ended, UTC),
        )
