"""Sending the log of one run to its debug.log, and its warnings to the user, while other runs share the process."""

import logging
import threading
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


class _Borrowing:
    """The first run takes the logger from the application, and the last gives it back as it was."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger, self._lock, self._runs = logger, threading.Lock(), 0

    def __enter__(self) -> logging.Logger:
        with self._lock:
            if not self._runs:
                self._level, self._propagate = self._logger.level, self._logger.propagate
                self._logger.setLevel(logging.DEBUG)
                self._logger.propagate = False
            self._runs += 1
        return self._logger

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._runs -= 1
            if not self._runs:
                self._logger.setLevel(self._level)
                self._logger.propagate = self._propagate


_borrowed = _Borrowing(logging.getLogger("outrider"))


@contextmanager
def logging_to(run_folder: Path, warn: Callable[[str], None]) -> Iterator[None]:
    handlers: list[logging.Handler] = [_Warnings(warn)]
    with suppress(OSError):
        handlers.append(_DebugFile(run_folder / DEBUG_LOG, encoding="utf-8", errors="backslashreplace"))
    with _borrowed as logger, ExitStack() as stack:
        stack.callback(_current.reset, _current.set(run_folder))
        for handler in handlers:
            handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(levelname)s %(name)s: %(message)s"))
            handler.addFilter(lambda _: _current.get() in (run_folder, None))
            logger.addHandler(handler)
            stack.callback(handler.close)
            stack.callback(logger.removeHandler, handler)
        yield
