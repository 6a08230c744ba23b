"""Writing to the user's stream, which may be a terminal, a CI log, or gone."""

import os
from contextlib import suppress
from typing import TextIO

from outrider.reports import text

_CODES = {"good": "32", "bad": "31", "infra": "33", "busy": "36", "dim": "2", "bold": "1"}

# Text with a style: a key of `_CODES`, or any other word for none.
Piece = str | tuple[str, str]


class Terminal:
    """Never raises: a run outlives the terminal that started it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.interactive = False
        with suppress(OSError, ValueError):
            self.interactive = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._colour = (self.interactive or bool(os.environ.get("FORCE_COLOR"))) and not os.environ.get("NO_COLOR")
        self.encoding: str = getattr(stream, "encoding", None) or "utf-8"

    def size(self) -> os.terminal_size:
        with suppress(OSError, ValueError):
            if all(size := os.get_terminal_size(self._stream.fileno())):
                return size
        return os.terminal_size((80, 24))

    def format(self, *pieces: Piece) -> str:
        """One line. Only the styles can put an escape sequence in it."""
        return "".join(map(self._paint, pieces)) + "\n"

    def line(self, *pieces: Piece) -> None:
        self.write(self.format(*pieces))

    def write(self, raw: str) -> None:
        with suppress(OSError, ValueError):
            self._stream.write(raw.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()

    def _paint(self, piece: Piece) -> str:
        words, style = (piece, "") if isinstance(piece, str) else piece
        safe = text.one_line(words)
        return f"\x1b[{_CODES[style]}m{safe}\x1b[0m" if self._colour and style in _CODES and safe else safe
