"""`results.json`. Its shape is public: fields may be added, and none may change or go."""

import math
from collections import Counter, defaultdict
from datetime import UTC, datetime

import msgspec
from msgspec import Struct

from outrider.model.plan import Outcome, Verdict
from outrider.model.records import HaltReason, Judgement, StopReason
from outrider.model.state import AttemptState, JobState, Phase, RunState
from outrider.reports import suspects, text, times
from outrider.reports.suspects import Finding
from outrider.reports.times import Times

FORMAT = 1
INDENTED_JOBS = 2000  # beyond this nobody reads the file by eye, and indenting would double it

_PASS = Judgement()


class AttemptResult(Struct, gc=False):
    id: str
    nodes: tuple[str, ...]
    exit_code: int | None
    verdict: Verdict | None
    cause: str | None
    evidence: str | None
    log: str  # relative to the run folder
    submitted: str
    started: str | None
    ended: str | None
    number: int
    explanation: str | None
    line: int | None
    blamed: tuple[str, ...]
    stopped: StopReason | None
    stuck: bool
    lost: float


class JobResult(Struct, gc=False):
    name: str
    outcome: Outcome | None
    reason: str | None
    metrics: dict[str, float]
    attempts: list[AttemptResult]
    group: str
    phase: Phase
    waiting_for: str | None
    times: Times
    curve: tuple[tuple[int, float], ...]


class NodeResult(Struct, gc=False):
    name: str
    jobs: int = 0
    faults: int = 0
    suspect: bool = False
    reason: str | None = None  # why it is a suspect
    causes: dict[str, int] = {}  # of its faults


class Results(Struct):
    format: int
    name: str
    run_id: str
    exit_code: int | None  # None until the run is over
    halted: HaltReason | None
    began: str
    ended: str | None
    counts: dict[Phase, int]
    times: Times
    findings: list[Finding]
    jobs: list[JobResult]
    nodes: list[NodeResult]


def build(state: RunState) -> Results:
    jobs = [_job(job, state.updated) for job in state.jobs.values()]
    nodes, findings = _nodes(state, suspects.find(state))
    return Results(
        format=FORMAT,
        name=state.plan.name,
        run_id=state.run_id,
        exit_code=state.exit_code,
        halted=state.halting.reason if state.halting else None,
        began=_iso(state.began),
        ended=None if state.exit_code is None else _iso(state.updated),
        counts=dict(+state.counts),
        times=times.total(job.times for job in jobs),
        findings=findings,
        jobs=jobs,
        nodes=nodes,
    )


def encode(state: RunState) -> bytes:
    return render(build(state))


def render(results: Results) -> bytes:
    encoded = to_json(results)
    return msgspec.json.format(encoded, indent=2) + b"\n" if len(results.jobs) <= INDENTED_JOBS else encoded


def to_json(document: object) -> bytes:
    try:
        return msgspec.json.encode(document)
    except UnicodeEncodeError:  # a lone surrogate, as from a file name that is not UTF-8
        return msgspec.json.encode(_encodable(msgspec.to_builtins(document)))


def _encodable(value: object) -> object:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value


def _job(job: JobState, now: float) -> JobResult:
    judgement = (job.attempts[-1].judgement if job.recent_attempts else None) or _PASS
    return JobResult(
        name=job.job.name,
        outcome=job.outcome,
        reason=job.reason,
        metrics={name: value for name, value in judgement.metrics.items() if math.isfinite(value)},
        attempts=[_attempt(attempt, attempt.id, job) for attempt in job.attempts if attempt.id is not None],
        group=job.job.group,
        phase=job.phase,
        waiting_for=job.waiting_for,
        times=times.of_job(job, now),
        curve=tuple(point for point in judgement.curve if math.isfinite(point[1])),
    )


def _attempt(attempt: AttemptState, scheduler_id: str, job: JobState) -> AttemptResult:
    judgement = attempt.judgement if attempt.judgement and attempt.judgement.verdict else _PASS
    return AttemptResult(
        id=scheduler_id,
        nodes=attempt.nodes,
        exit_code=attempt.exit_code,
        verdict=judgement.verdict,
        cause=judgement.cause,
        evidence=judgement.evidence or None,
        log=attempt.log,
        submitted=_iso(attempt.submitted),
        started=None if attempt.started is None else _iso(attempt.started),
        ended=None if attempt.ended is None else _iso(attempt.ended),
        number=attempt.number,
        explanation=judgement.explanation or None,
        line=judgement.line,
        blamed=judgement.blamed,
        stopped=attempt.stop,
        stuck=attempt.stuck,
        lost=round(times.lost_by(attempt, job), 3),
    )


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="microseconds")


def _nodes(state: RunState, findings: list[Finding]) -> tuple[list[NodeResult], list[Finding]]:
    """Every node that the run used or meant to. Outside a survey, a suspect was blamed alone and passed nothing."""
    jobs: Counter[str] = Counter({host: 0 for hosts in state.plan.surveys.values() for host in hosts})
    causes: dict[str, Counter[str]] = defaultdict(Counter)
    blamed_alone: set[str] = set()
    cleared: set[str] = set()
    for job in state.jobs.values():
        for node in {node for attempt in job.attempts for node in attempt.nodes}:
            jobs[node] += 1
        if job.outcome == "passed" and job.attempts:
            cleared.update(job.attempts[-1].nodes)
        for attempt in job.attempts:
            if attempt.judgement and attempt.judgement.cause not in state.pardoned:
                for node in attempt.judgement.blamed:
                    causes[node][attempt.judgement.cause or "unknown"] += 1
                if len(attempt.judgement.blamed) == 1 and job.job.each is None:
                    blamed_alone.update(attempt.judgement.blamed)

    reasons = {finding.nodes[0]: finding.detail for finding in findings if finding.kind == "node"}
    at_fault = [
        Finding("node", (node,), f"at fault in {describe_faults(causes[node])}, and no job passed on it")
        for node in state.blamed
        if node in blamed_alone and node not in cleared and node not in reasons
    ]
    reasons |= {finding.nodes[0]: finding.detail for finding in at_fault}
    nodes = [
        NodeResult(name, jobs[name], causes[name].total(), name in reasons, reasons.get(name), dict(causes[name]))
        for name in sorted({*jobs, *causes, *reasons}, key=text.natural)
    ]
    return nodes, at_fault + findings


def describe_faults(causes: dict[str, int]) -> str:
    """`3 attempts (gpu-ecc and preflight)`."""
    return f"{text.plural(sum(causes.values()), 'attempt')} ({text.listing(list(causes), 3)})"
