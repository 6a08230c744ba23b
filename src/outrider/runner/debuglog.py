"""Sending the log of one run to its debug.log, and its warnings to the user, while other runs share the process."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

DEBUG_LOG = "debug.log"

# Tasks and `asyncio.to_thread` inherit it. A record from any other thread goes to every run.
_current: ContextVar[Path | None] = ContextVar("run_folder", default=None)


class _Warnings(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


class _DebugFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """A full disk is reported once, by the journal."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to(run_folder: Path, warn: Callable[[str], None]) -> Iterator[None]:
    logger = logging.getLogger("outrider")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    handlers: list[logging.Handler] = [_Warnings(warn)]
    with suppress(OSError):
        handlers.append(_DebugFile(run_folder / DEBUG_LOG, encoding="utf-8", errors="backslashreplace"))
    with ExitStack() as stack:
        stack.callback(_current.reset, _current.set(run_folder))
        for handler in handlers:
            handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s"))
            handler.addFilter(lambda _: _current.get() in (run_folder, None))
            logger.addHandler(handler)
            stack.callback(handler.close)
            stack.callback(logger.removeHandler, handler)
        yield
