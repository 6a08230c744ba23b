"""Matrices, and putting their values in place of `$(key)`."""

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from outrider.model.plan import Metric
from outrider.spec import values
from outrider.spec.kinds import Kind, entries, list_of, mismatch
from outrider.spec.messages import Place, quoted, unknown

Row = dict[str, str]
Matrix = dict[str, tuple[str, ...]] | tuple[Row, ...]

# The matrix keys that also set the job key of the same name.
SETTING_KEYS = {"nodes": values.count(1), "gpus": values.count(0), "image": values.TEXT, "cluster": values.TEXT}

REFERENCE = re.compile(rf"(\$?)\$\(({values.IDENTIFIER_PATTERN})\)")


def _cell(key: str, value: Any, place: Place) -> str:
    return str(SETTING_KEYS.get(key, values.SCALAR).read(value, place))


def _axis(key: str, value: Any, place: Place) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        return (_cell(key, value, place),)
    if not value:
        raise place.error("the list is empty, so the matrix would make no jobs")
    if key in ("include", "exclude") and isinstance(value[0], Mapping):
        raise place.error("a matrix cannot add or drop rows; list those that you want, as in [{ a = 1 }, { a = 2 }]")
    return tuple(_cell(key, item, place.at(index)) for index, item in enumerate(value))


def _row(value: Any, place: Place) -> Row:
    row = {values.identifier(key, place): _cell(key, item, place.at(key)) for key, item in entries(value, place)}
    if not row:
        raise place.error("the row is empty; give it at least one key")
    return row


class _MatrixKind(Kind):
    def __init__(self) -> None:
        self._any_axis = list_of(values.SCALAR)
        table = {"type": "object", "propertyNames": values.IDENTIFIER.schema}
        axes = {**table, "additionalProperties": self._any_axis.schema}
        listed_rows = {"type": "array", "items": {**table, "additionalProperties": values.SCALAR.schema}, "minItems": 1}
        super().__init__(self._read, {"anyOf": [axes, listed_rows]})

    def child(self, key: str) -> Kind:
        return SETTING_KEYS.get(key, self._any_axis)

    def _read(self, value: Any, place: Place) -> Matrix:
        if isinstance(value, Mapping):
            return {
                values.identifier(key, place): _axis(key, axis, place.at(key)) for key, axis in entries(value, place)
            }
        if not isinstance(value, list | tuple) or not value or not isinstance(value[0], Mapping):
            raise mismatch(place, "a table of lists or a list of tables", value, 'write it like { size = ["s", "l"] }')
        return tuple(_row(row, place.at(index)) for index, row in enumerate(value))


def _threshold(value: Any, place: Place) -> float | str:
    if isinstance(value, str) and (match := REFERENCE.fullmatch(value)) and not match[1]:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise mismatch(place, 'a finite number, or "$(key)" for a value of the matrix', value)
    return float(value)


MATRIX = _MatrixKind()
THRESHOLD = Kind(_threshold, {"type": ["number", "string"], "pattern": rf"^\$\({values.IDENTIFIER_PATTERN}\)$"})


def row_count(matrix: Matrix) -> int:
    return math.prod(map(len, matrix.values())) if isinstance(matrix, dict) else len(matrix)


def shared_keys(matrix: Matrix) -> Collection[str]:
    """Those that every row has."""
    return matrix if isinstance(matrix, dict) else [key for key in matrix[0] if all(key in row for row in matrix)]


def rows(matrix: Matrix) -> Iterator[Row]:
    """In a product the last key varies fastest. An empty table has one row, which is empty."""
    if isinstance(matrix, dict):
        return (dict(zip(matrix, cells, strict=True)) for cells in itertools.product(*matrix.values()))
    return iter(matrix)


def label(row: Row) -> str:
    return f"[{','.join(map('='.join, row.items()))}]" if row else ""


def substitute(written: str, variables: Row) -> str:
    """One pass, so that a value stays text. `$(other)` is left for a shell, and `$$(key)` gives `$(key)`."""
    result, references = _split(written)
    for whole, key, following in references:
        if key not in variables:
            result += whole + following
        else:
            result += (whole[1:] if whole[1] == "$" else variables[key]) + following
    return result


@functools.lru_cache(maxsize=1024)
def _split(written: str) -> tuple[str, list[tuple[str, str, str]]]:
    """The text before the first reference, then each reference with its key and the text that follows it."""
    first, *rest = REFERENCE.split(written)
    triples = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
    return first, [(f"{escape}$({key})", key, following) for escape, key, following in triples]


def metric(table: Mapping[str, Any], variables: Row, place: Place) -> Metric:
    low, high = _limit(table, "min", variables, place), _limit(table, "max", variables, place)
    if low is not None and high is not None and low > high:
        raise place.error(f"`min` ({low:g}) is above `max` ({high:g}), so no value could pass")
    return Metric(table.get("regex"), table.get("reduce", "last"), low, high)


def _limit(table: Mapping[str, Any], side: str, variables: Row, place: Place) -> float | None:
    written: float | str | None = table.get(side)
    if not isinstance(written, str):
        return written
    key = written[2:-1]
    if key not in variables:
        raise place.at(side).error(unknown("matrix key", key, variables, "give it a value in every row of the matrix"))
    try:
        limit = float(variables[key])
    except ValueError:
        limit = math.nan
    if not math.isfinite(limit):
        raise place.at(side).error(f"{written} is {quoted(variables[key])} in one row, which is not a finite number")
    return limit
