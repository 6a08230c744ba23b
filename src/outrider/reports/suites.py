"""The JUnit files that a job's last attempt left in its output folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from outrider.model.state import OUTPUTS_FOLDER, JobState, RunState

MAX_FILE_BYTES = 64 * 1024 * 1024


class Suite(Struct, gc=False):
    name: str
    tests: int = 0
    failures: int = 0
    errors: int = 0
    skipped: int = 0
    time: float = 0.0
    cases: list[bytes] = []  # each a whole <testcase>
    failing: list[str] = []  # the names of those that failed or hit an error


class Unreadable(Struct, gc=False):
    file: str
    problem: str

    def __str__(self) -> str:
        return f"its JUnit file {self.file} {self.problem}"


# With the name of its job.
Found = tuple[str, Suite | Unreadable]


def read(state: RunState, folder: Path) -> Iterator[Found]:
    for name, job in state.jobs.items():
        if job.job.junit:
            yield from ((name, found) for found in _read(job, folder))


def _read(job: JobState, folder: Path) -> Iterator[Suite | Unreadable]:
    if not job.recent_attempts or job.outcome not in ("passed", "failed", "errored"):
        return
    attempt = job.attempts[-1]
    outputs = folder / attempt.folder / OUTPUTS_FOLDER
    ran_its_course = job.outcome != "errored" and attempt.stop != "stop-after"
    seen: set[Path] = set()
    for pattern in job.job.junit:
        paths = _matches(outputs, pattern)
        if not paths and ran_its_course:
            yield Unreadable(pattern, f"is missing from {attempt.folder}/{OUTPUTS_FOLDER}")
        for path in paths:
            if path not in seen:
                seen.add(path)
                found = _parse(path, str(path.relative_to(outputs)))
                yield from (part for part in found if ran_its_course or isinstance(part, Suite))


def _matches(outputs: Path, pattern: str) -> list[Path]:
    try:
        literal = outputs / pattern  # a name such as `unit[core].xml` is not meant as a pattern
        if literal.is_relative_to(outputs) and literal.is_file():
            return [literal]
        return sorted(path for path in outputs.glob(pattern) if path.is_file())
    except (OSError, ValueError, NotImplementedError):
        return []


def _parse(path: Path, name: str) -> list[Suite] | list[Unreadable]:
    from junitparser import JUnitXml, JUnitXmlError

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            return [Unreadable(name, f"is over the limit of {MAX_FILE_BYTES >> 20} MiB")]
        with path.open("rb") as file:
            document = JUnitXml.fromfile(file)
        return [_suite(suite, name) for suite in document]
    except OSError as error:
        return [Unreadable(name, f"cannot be read: {error.strerror or error}")]
    except JUnitXmlError:
        return [Unreadable(name, "is malformed: its root is neither <testsuites> nor <testsuite>")]
    except (SyntaxError, ValueError, LookupError, RecursionError) as error:  # bad XML, encoding or nesting
        return [Unreadable(name, f"is malformed: {error}")]


def _suite(source: Any, file: str) -> Suite:
    from junitparser import Error, Failure

    suite = Suite(source.name or file)
    for case in source:
        kinds = {type(result) for result in case.result}
        suite.tests += 1
        suite.time += _seconds(case)
        written = case.tostring()
        suite.cases.append(written[: written.rindex(b">") + 1] + b"\n")  # less any text that follows the element
        if Failure in kinds:
            suite.failures += 1
        elif Error in kinds:
            suite.errors += 1
        elif kinds:
            suite.skipped += 1
        if Failure in kinds or Error in kinds:
            suite.failing.append(f"{case.classname}.{case.name}" if case.classname else case.name or "")
    return suite


def _seconds(case: Any) -> float:
    try:
        return float(case.time or 0)
    except ValueError:
        return 0.0
