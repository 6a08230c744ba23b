"""How long to wait, as Python callers write it."""

from datetime import timedelta

from outrider.model.durations import MAX_DURATION, parse_duration
from outrider.model.errors import InputError

Duration = str | float | timedelta


def seconds(duration: Duration | None) -> float | None:
    """A number is in seconds, as everywhere in Python."""
    if duration is None:
        return None
    if isinstance(duration, str):
        return parse_duration(duration)
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_DURATION:
        raise InputError(f'{duration!r} is not a duration; give seconds, a timedelta, or text like "1h30m"')
    return float(value)
