"""`junit.xml`: a test case for each job, then the suites that jobs wrote themselves.

Only a job's last attempt counts. Earlier ones are reruns in Maven Surefire's notation, which Jenkins reads.
The text is written directly, since an element tree for 100,000 jobs is several times slower and larger.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import structs

from outrider.reports import files, text
from outrider.reports.results import AttemptResult, JobResult, Results
from outrider.reports.suites import Found, Suite, Unreadable

LOG_LINES = 50
MOST_LOGS = 500  # further failures only name their log


def render(results: Results, found: Iterable[Found], folder: Path) -> Iterator[bytes]:
    own = [_named_after(job, part) for job, part in found]
    counts = results.counts
    jobs = Suite(results.name, len(results.jobs), counts.get("failed", 0), counts.get("errored", 0))
    jobs.skipped = jobs.tests - jobs.failures - jobs.errors - counts.get("passed", 0)
    jobs.time = results.times.running

    yield b'<?xml version="1.0" encoding="utf-8"?>\n'
    yield f"<testsuites {_totals(results.name, [jobs, *own])}>\n".encode()
    yield f'<testsuite {_totals(jobs.name, [jobs])} timestamp="{results.began[:19]}">\n'.encode()
    logs_left = MOST_LOGS
    classname = _attribute(results.name)
    for job in results.jobs:
        logs_left -= job.outcome in ("failed", "errored")
        yield _case(job, classname, folder if logs_left >= 0 else None).encode()
    yield b"</testsuite>\n"
    for suite in own:
        yield f"<testsuite {_totals(suite.name, [suite])}>\n".encode()
        yield from suite.cases
        yield b"</testsuite>\n"
    yield b"</testsuites>\n"


def _named_after(job: str, found: Suite | Unreadable) -> Suite:
    if isinstance(found, Suite):
        return structs.replace(found, name=f"{job}/{found.name}")
    error = _element("error", "junit-file", str(found))
    case = f'<testcase classname="{_attribute(job)}" name="{_attribute(found.file)}" time="0">{error}</testcase>\n'
    return Suite(f"{job}/{found.file}", tests=1, errors=1, cases=[case.encode()])


def _totals(name: str, parts: list[Suite]) -> str:
    return (
        f'name="{_attribute(name)}" tests="{sum(part.tests for part in parts)}"'
        f' failures="{sum(part.failures for part in parts)}" errors="{sum(part.errors for part in parts)}"'
        f' skipped="{sum(part.skipped for part in parts)}" time="{sum(part.time for part in parts):.3f}"'
    )


def _case(job: JobResult, classname: str, folder: Path | None) -> str:
    inside = _properties(job) + _result(job, folder) + "".join(_rerun(job, attempt) for attempt in job.attempts[:-1])
    head = f'<testcase classname="{classname}" name="{_attribute(job.name)}" time="{job.times.running:.3f}"'
    return f"{head}>{inside}</testcase>\n" if inside else f"{head}/>\n"


def _properties(job: JobResult) -> str:
    listed = "".join(f'<property name="{_attribute(name)}" value="{value!r}"/>' for name, value in job.metrics.items())
    return f"<properties>{listed}</properties>" if listed else ""


def _result(job: JobResult, folder: Path | None) -> str:
    if job.outcome == "passed":
        return ""
    if job.outcome not in ("failed", "errored"):
        status = job.outcome or "not finished"
        return _element("skipped", status, f"{status}: {job.reason}" if job.reason else status)
    tag = "failure" if job.outcome == "failed" else "error"
    if not job.attempts:
        return _element(tag, job.outcome, job.reason or job.outcome)
    last = job.attempts[-1]
    log = files.tail(folder / last.log, LOG_LINES) if folder else []
    body = "\n".join([_account(last), *([""] if log else []), *log])
    return _element(tag, last.cause or job.outcome, job.reason or job.outcome, text.markup(body))


def _rerun(job: JobResult, attempt: AttemptResult) -> str:
    fate = "flaky" if job.outcome == "passed" else "rerun"
    kind = "Failure" if attempt.verdict in ("user", "unclear") else "Error"
    cause = attempt.cause or attempt.stopped or "rerun"
    message = f"attempt {attempt.number} was rerun: {attempt.explanation or cause}"
    return _element(fate + kind, cause, message, f"<stackTrace>{text.markup(_account(attempt))}</stackTrace>")


def _account(attempt: AttemptResult) -> str:
    facts = {
        "verdict": attempt.verdict and f"{attempt.verdict} ({attempt.cause})",
        "evidence": attempt.evidence,
        "exit code": attempt.exit_code,
        "nodes": ",".join(attempt.nodes) or None,
        "log": attempt.log,
    }
    return "\n".join(f"{name}: {value}" for name, value in facts.items() if value is not None)


def _element(tag: str, kind: str, message: str, inside: str = "") -> str:
    return f'<{tag} type="{_attribute(kind)}" message="{_attribute(message)}">{inside}</{tag}>'


def _attribute(raw: str) -> str:
    return text.markup(raw).replace("\n", "&#10;").replace("\t", "&#9;")
