"""The shapes that a value can have. Each checks a value, gives it its one inner form, and knows its JSON Schema."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from outrider.model.errors import InputError
from outrider.spec.messages import Place, described, quoted, unknown

Reader = Callable[[Any, Place], Any]
Schema = dict[str, Any]


class Kind:
    def __init__(self, read: Reader, schema: Schema, *, textual: bool = False) -> None:
        self.read = read
        self.schema = schema
        self.textual = textual  # on the command line, `true` and `1.10` are text

    def child(self, key: str) -> "Kind | None":
        """The kind of what stands under this key, if this is a table."""
        return None


class Key(NamedTuple):
    kind: Kind
    summary: str  # for editors; docs/scenarios.md is the reference


class Section(dict[str, Any]):
    """A checked table, and where it was first written."""

    __slots__ = ("place",)

    def __init__(self, place: Place, items: Mapping[str, Any] | None = None) -> None:
        super().__init__(items or ())
        self.place = place

    def require(self, key: str, example: str) -> Any:
        if self.get(key) is None:
            raise self.place.error(f"`{key}` is missing; add, for example, {key} = {example}")
        return self[key]


def merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge deeply, and anything else is replaced. Neither argument changes."""
    result = Section(below.place, below) if isinstance(below, Section) else dict(below)
    for key, value in above.items():
        old = result.get(key)
        result[key] = merged(old, value) if isinstance(old, dict) and isinstance(value, dict) else value
    return result


def mismatch(place: Place, wanted: str, value: object, advice: str = "") -> InputError:
    return place.error(f"expected {wanted}, not {described(value)}{advice and '; '}{advice}")


def entries(value: Any, place: Place) -> Iterable[tuple[str, Any]]:
    if not isinstance(value, dict | Mapping):
        doubled = isinstance(value, list) and value and isinstance(value[0], Mapping)
        advice = "write [single brackets], not [[double]]" if doubled else 'write it like { key = "value" }'
        raise mismatch(place, "a table", value, advice)
    for key, item in value.items():
        if not isinstance(key, str):
            raise mismatch(place, "keys that are strings", key)
        if item is not None:  # how Python callers leave a key out
            yield key, item


class Table(Kind):
    """A table with fixed keys."""

    def __init__(
        self,
        keys: Mapping[str, Key],
        *,
        extra: Callable[[str], Kind | None] = lambda key: None,
        advice: Callable[[str], str | None] = lambda key: None,
        finish: Callable[[Section], Any] = lambda section: section,
    ) -> None:
        self.keys = keys
        self._extra, self._advice, self._finish = extra, advice, finish
        properties = {name: {"description": key.summary, **key.kind.schema} for name, key in keys.items()}
        super().__init__(self._read, {"type": "object", "properties": properties, "additionalProperties": False})

    def child(self, key: str) -> Kind | None:
        return self.keys[key].kind if key in self.keys else self._extra(key)

    def _read(self, value: Any, place: Place) -> Any:
        section = Section(place)
        for key, item in entries(value, place):
            kind = self.child(key)
            if kind is None:
                raise place.error(self._complaint(key, item, place))
            section[key] = kind.read(item, place.at(key))
        return self._finish(section)

    def _complaint(self, key: str, item: Any, place: Place) -> str:
        if isinstance(item, Mapping) and "command" in item and place.keys[:1] == ("jobs",):
            return f'unknown key {quoted(key)}; put a name with a dot in quotes: [jobs."{place.keys[1]}.{key}"]'
        if isinstance(item, Mapping) and "command" in item and not place.keys and "jobs" in self.keys:
            return f"unknown key {quoted(key)}; a job's table is [{Place('', place.folder).at('jobs', key)}]"
        if advice := self._advice(key):
            return f"unknown key {quoted(key)}; {advice}"
        return unknown("key", key, self.keys, "`outrider schema` lists the keys" if len(self.keys) > 12 else "")


class Named(Kind):
    """A table whose keys the user chooses."""

    def __init__(self, names: Kind, values: Kind) -> None:
        self._names, self._values = names, values
        schema = {"type": "object", "propertyNames": names.schema, "additionalProperties": values.schema}
        super().__init__(self._read, schema)

    def child(self, key: str) -> Kind:
        return self._values

    def _read(self, value: Any, place: Place) -> dict[str, Any]:
        return {self._names.read(key, place): self._item(key, item, place) for key, item in entries(value, place)}

    def _item(self, key: str, item: Any, place: Place) -> Any:
        if isinstance(self._values, Table) and not isinstance(item, dict | Mapping):
            if key in self._values.keys:
                raise place.at(key).error(f"it belongs in a table with a name, such as [{place.keys[-1]}.NAME]")
            if not isinstance(item, list):
                raise mismatch(place.at(key), "a table", item, f"write {{ {next(iter(self._values.keys))} = ... }}")
        return self._values.read(item, place.at(key))


def list_of(kind: Kind) -> Kind:
    """Read as a tuple. One item may stand without its brackets."""

    def read(value: Any, place: Place) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            return (kind.read(value, place),)
        return tuple(kind.read(item, place.at(index)) for index, item in enumerate(value))

    return Kind(read, {"anyOf": [{"type": "array", "items": kind.schema}, kind.schema]}, textual=kind.textual)


def or_none(word: str, kind: Kind) -> Kind:
    """Reads `word` as None. TOML has no null, so this is how a job undoes what it inherits."""

    def read(value: Any, place: Place) -> Any:
        return None if value == word else kind.read(value, place)

    return Kind(read, {"anyOf": [kind.schema, {"const": word}]}, textual=kind.textual)


def choice(*words: str, otherwise: Kind | None = None) -> Kind:
    """One of some words, or else a number of the other kind."""
    wanted = ", ".join(f'"{word}"' for word in words) + (" or a number" if otherwise else "")

    def read(value: Any, place: Place) -> Any:
        if value in words:
            return value
        if isinstance(value, str):
            raise place.error(unknown("value", value, words, f"choose from {wanted}"))
        if otherwise:
            return otherwise.read(value, place)
        raise mismatch(place, f"one of {wanted}", value)

    schema = {"enum": list(words)}
    return Kind(read, {"anyOf": [schema, otherwise.schema]} if otherwise else schema)
