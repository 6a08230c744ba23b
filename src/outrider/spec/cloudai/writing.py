"""Writing a scenario as a person would: one table for each job, one line for each key, and comments."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tomli_w

from outrider.spec.keys import JOB_KEYS
from outrider.spec.messages import printable


def pruned(table: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that say nothing: None, and empty lists and tables."""
    items = ((key, pruned(value) if isinstance(value, dict) else value) for key, value in table.items())
    return {key: value for key, value in items if value not in (None, [], {})}


def scenario_text(document: Mapping[str, Any], heading: Sequence[str], descriptions: Mapping[str, str]) -> str:
    top = {key: value for key, value in document.items() if not isinstance(value, dict)}
    blocks = [[_comment(line) for line in heading], list(_lines(top))]
    for name, table in document.get("clusters", {}).items():
        blocks.append([f"[clusters.{_key(name)}]", *_lines(table)])
    if "defaults" in document:
        blocks.append(["[defaults]", *_lines(document["defaults"])])
    for name, table in document.get("jobs", {}).items():
        remark = f"  {_comment(descriptions[name])}" if descriptions.get(name) else ""
        in_order = {key: table[key] for key in JOB_KEYS if key in table}
        blocks.append([f"[jobs.{_key(name)}]{remark}", *_lines(in_order)])
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _comment(text: str) -> str:
    return f"# {printable(text)}"


def _lines(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _lines(value, f"{prefix}{_key(key)}.")
        else:
            yield f"{prefix}{_key(key)} = {_value(value)}"


def _key(key: str) -> str:
    return tomli_w.dumps({key: 0}).removesuffix(" = 0\n")


def _value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, str) and '"' in value and "'" not in value and value.replace("\n", "").isprintable():
        return f"'''\n{value}'''" if "\n" in value else f"'{value}'"
    return tomli_w.dumps({"x": value}).removeprefix("x = ").removesuffix("\n")
