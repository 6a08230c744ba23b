"""Reading the end of a log, and replacing a file so that no reader sees half of it."""

import os
import re
import threading
from collections.abc import Iterable
from pathlib import Path

from outrider.reports.text import clip, visible

_TAIL_BYTES = 32 * 1024
_LINE_LENGTH = 400
_COLOUR_OR_CURSOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def replace(path: Path, chunks: Iterable[bytes]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_native_id()}")
    try:
        with draft.open("wb") as file:
            file.writelines(chunks)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def tail(log: Path, count: int) -> list[str]:
    """The last lines of a log of any size, as a terminal would have left them. An unreadable log has none."""
    try:
        with log.open("rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = file.read(_TAIL_BYTES).decode(errors="replace").rstrip().split("\n")
    except OSError:
        return []
    if start and len(lines) > 1:
        del lines[0]  # cut by the seek
    return [] if lines == [""] else [_as_shown(line) for line in lines[-count:]]


def _as_shown(line: str) -> str:
    last_drawn = _COLOUR_OR_CURSOR.sub("", line).rstrip().rpartition("\r")[2]
    return visible(clip(last_drawn, _LINE_LENGTH))
