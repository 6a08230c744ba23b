"""`outrider.run` and `outrider.start`. The runner has a thread of its own, so the caller's loop is never in the way."""

import asyncio
import functools
import json
import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from outrider import spec
from outrider.api.jobs import Job, as_toml
from outrider.api.results import Result
from outrider.journal import OwnedError
from outrider.model.errors import InputError
from outrider.model.places import resolved
from outrider.model.records import Halting
from outrider.runner import opening
from outrider.runner.clusters import list_nodes
from outrider.runner.loop import Runner

Scenario = str | os.PathLike[str] | Job | Iterable[Job]


class RunOptions(TypedDict, total=False):
    cluster: str | None
    out: str | os.PathLike[str] | None
    max_parallel: int | None
    patterns: Sequence[str]
    overrides: Mapping[str, Any]
    defaults: Mapping[str, Any]


def run(scenario: Scenario, **options: Unpack[RunOptions]) -> Result:
    """Run a scenario file, or jobs, to the end. An interrupt cancels the jobs and waits until they are gone.

    `cluster`, `out`, `max_parallel`, `patterns` and `overrides` are --cluster, --out, -j, -k and --set.
    `defaults` are job keys that apply where nothing else sets them. Bad input raises `InputError`.
    """
    with start(scenario, **options) as started:
        return started.wait()


def start(scenario: Scenario, **options: Unpack[RunOptions]) -> "Run":
    """As `run`, but return as soon as the scenario has been checked."""
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(RunOptions.__annotations__)}")
    out = options.get("out")
    return Run(_loader(scenario, options), Path(out) if out else None)


class Run:
    """A run that is under way. Await it, or call `wait`. Leaving it as a `with` block cancels what is unfinished."""

    folder: Path
    """The run folder."""

    def __init__(self, load: Callable[[], spec.Loaded], out: Path | None) -> None:
        self._runner: Runner | None = None
        self._cancelled = False
        self._opened = threading.Event()
        self._result: Future[Result] = Future()
        self._result.set_running_or_notify_cancel()  # so that cancelling a task that awaits us leaves it alone
        threading.Thread(target=self._drive, args=(load, out), name="outrider-run", daemon=True).start()
        try:
            self._opened.wait()
        except BaseException:
            self.cancel()
            raise
        if self._result.done():
            self._result.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
        self._result.exception()

    def __await__(self) -> Generator[Any, None, Result]:
        try:
            return (yield from asyncio.wrap_future(self._result).__await__())
        except asyncio.CancelledError:
            self.cancel()
            raise

    def done(self) -> bool:
        return self._result.done()

    def wait(self, timeout: float | None = None) -> Result:
        """Raises `TimeoutError` after `timeout` seconds, and the run goes on."""
        return self._result.result(timeout)

    def cancel(self) -> None:
        """Ask for all jobs to stop. `wait` returns once they are gone."""
        self._cancelled = True
        if self._runner:
            self._runner.post(Halting("cancel"))

    def _drive(self, load: Callable[[], spec.Loaded], out: Path | None) -> None:
        try:
            self._result.set_result(self._see_through(load(), out))
        except OwnedError as error:
            self._result.set_exception(InputError(f"{error}; choose another `out`, or wait for it"))
        except BaseException as error:
            self._result.set_exception(error)
        finally:
            self._opened.set()

    def _see_through(self, loaded: spec.Loaded, out: Path | None) -> Result:
        with opening.begin(loaded, out) as tenure:
            self.folder = tenure.folder
            if tenure.state.exit_code is None:
                self._runner = Runner(tenure)
                if self._cancelled:
                    self.cancel()
                asyncio.run(self._runner.run(self._opened.set))
            return Result(tenure.state, tenure.folder)


def _loader(scenario: Scenario, options: RunOptions) -> Callable[[], spec.Loaded]:
    overrides = {**options.get("overrides", {})}
    if options.get("max_parallel") is not None:
        overrides["max_parallel"] = options["max_parallel"]
    patterns = options.get("patterns", ())
    settings: dict[str, Any] = {
        "cluster": options.get("cluster"),
        "overrides": [f"{key}={_inline(as_toml(value))}" for key, value in overrides.items()],
        "patterns": [patterns] if isinstance(patterns, str) else patterns,
        "fallbacks": as_toml(options.get("defaults", {})),
        "list_nodes": list_nodes,
    }
    if isinstance(scenario, str | os.PathLike):
        return functools.partial(spec.load, Path(scenario), **settings)
    return functools.partial(spec.load_tables, {"jobs": _tables(scenario)}, folder=resolved(), **settings)


def _tables(jobs: Job | Iterable[Job]) -> dict[str, Any]:
    tables = {}
    for job in [jobs] if isinstance(jobs, Job) else jobs:
        if not isinstance(job, Job):
            raise InputError(f"expected a scenario's path or a list of outrider.Job, and the list holds {job!r}")
        if job.name in tables:
            raise InputError(f"two jobs are named `{job.name}`; rename one")
        tables[job.name] = job._table
    return tables


def _inline(value: Any) -> str:
    """As TOML on one line, which is what --set reads."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(str(key))} = {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if not isinstance(value, str | int | float):
        raise InputError(f"an override holds {value!r}, which a scenario cannot")
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
