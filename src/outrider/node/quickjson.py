"""`json.loads` and `json.dumps`, by the C code beneath them. `json` itself imports `re`, a quarter of an agent's start.

That code is private to CPython, so wherever it is missing, differs or finds fault, `json` has the last word.
"""

from __future__ import annotations

from .lean import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Defaults:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


def loads(data: bytes) -> Any:
    with suppress(Exception):
        import _json

        text = data.decode().strip(" \t\r\n")
        value, end = _json.make_scanner(_Defaults)(text, 0)  # type: ignore[arg-type]
        if end == len(text):
            return value
    import json

    return json.loads(data)


def dumps(value: Any) -> bytes:
    with suppress(Exception):
        import _json

        encode = _json.make_encoder({}, None, _json.encode_basestring_ascii, None, ": ", ", ", False, False, True)  # type: ignore[arg-type]
        return "".join(encode(value, 0)).encode()
    import json

    return json.dumps(value).encode()
