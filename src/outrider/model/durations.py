"""Durations as people write them: `90s`, `1h30m`, `7d`, and Slurm's `01:30:00` and `1-12:00:00`."""

import re

from outrider.model.errors import InputError

MAX_DURATION = 3650 * 86400.0

_UNITS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"
_WITH_UNITS = re.compile(" ?".join(f"(?:({_NUMBER}){unit})?" for unit in _UNITS))
_CLOCK = re.compile(r"(?:([0-9]{1,6})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])")
_FORMS = "write it like 90s, 1h30m, 7d, 01:30:00 or 1-12:00:00"


def parse_duration(text: str) -> float:
    """Seconds. Raises `InputError` for anything that could be read in two ways."""
    written = str(text).strip()
    match = _CLOCK.fullmatch(written) or _WITH_UNITS.fullmatch(written)
    if not match or not written:
        raise InputError(_complaint(written))
    seconds = sum(float(count) * size for count, size in zip(match.groups(), _UNITS.values(), strict=False) if count)
    if seconds > MAX_DURATION:
        raise InputError(f"the duration `{written}` is over the limit of {format_duration(MAX_DURATION)}")
    return round(seconds, 9)


def _complaint(written: str) -> str:
    if re.fullmatch(_NUMBER, written):
        return f'the duration `{written}` has no unit; write "{written}s", "{written}m" or "{written}h"'
    if match := re.fullmatch(r"([0-9]{1,6}):([0-9]{2})", written):
        first, second = int(match[1]), int(match[2])
        return f'the duration `{written}` is ambiguous; write "{first}m{second}s" or "{first}h{second}m"'
    return f"{written[:40]!r} is not a duration; {_FORMS}"


def format_duration(seconds: float) -> str:
    """Short, and readable by `parse_duration`: `250ms`, `4.2s`, `1m30s`, `1d12h`. From 10 s up, in whole seconds."""
    milliseconds = round(max(seconds, 0.0) * 1000)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    if milliseconds < 10_000:
        return f"{round(milliseconds / 1000, 1):g}s"
    rest, parts = round(seconds), []
    for unit in "dhms":
        count, rest = divmod(rest, int(_UNITS[unit]))
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts)
