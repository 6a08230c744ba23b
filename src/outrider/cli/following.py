"""Copying a job's logs to standard output as they grow."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from outrider.model.state import AttemptState

_CHUNK = 1 << 20


class LogStream:
    def __init__(self, run_folder: Path, first_attempt: int = 1) -> None:
        self._folder = run_folder
        self._number = first_attempt
        self._position = 0

    def catch_up(self, attempts: Sequence[AttemptState]) -> None:
        """Print what is new, going on from one attempt to the next."""
        for attempt in attempts:
            if attempt.number > self._number:
                self._number, self._position = attempt.number, 0
            if attempt.number == self._number:
                self._copy(self._folder / attempt.log)

    def _copy(self, log: Path) -> None:
        with suppress(FileNotFoundError), log.open("rb") as file:
            file.seek(self._position)
            while chunk := file.read(_CHUNK):
                self._position += len(chunk)
                sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
