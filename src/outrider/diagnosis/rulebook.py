"""The rules, ours from rules/*.toml and the user's, compiled so that one pass over a text tries them all."""

import functools
import re
import tomllib
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any, Literal

import msgspec
import re2

from outrider.model.errors import InputError
from outrider.model.plan import Rule, Verdict

# How a matching line bears on the verdict. `weighing` sets one against another.
Kind = Literal[
    # The user's:
    "firm",  # a mistake or a limit, whatever else the log holds
    "bug",  # an exception that only code causes, though a fault may have led the code there
    "plain",  # an error that broken hardware can cause too
    "missing",  # something is absent, which a failed download just before would explain
    "vague",  # it says that something failed, and leaves the reason to another line
    "remark",  # it only looks like an error; shown where there is nothing better
    # The infrastructure's:
    "hard",  # programs do not get over it
    "transient",  # programs often do
    # Either's:
    "symptom",
    # Nobody's:
    "progress",  # the work goes on
    "recovery",  # what went wrong before is over
    "noise",  # printed after any failure, or harmless
    # One of the user's own `[[rules]]`:
    "configured",
]

_VERDICTS: dict[Kind, Verdict] = {"hard": "infra", "transient": "infra", "symptom": "unclear"}
_PRECEDENCE: dict[Kind, int] = {"hard": 1, "transient": 2, "symptom": 3, "vague": 4, "recovery": 5, "progress": 6}
_DFA_MEMORY = 48 << 20

# An anchor, or else an escape or a character class, in which `^` and `$` are no anchors.
_ANCHOR = re.compile(r"[$^]|\\[Az]|(\\Q.*?\\E|\\[pP]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|\[:\^?\w+:\]|[^\]\\])*\])")


class Signature(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """One rule. Its patterns are RE2, ignore case, and see one line without its rank prefix.

    In them `^` also matches after a logger's own prefix, which ends in `] ` or `| `.
    """

    cause: str
    kind: Kind
    explanation: str
    match: tuple[str, ...]
    unless: tuple[str, ...] = ()
    priority: int = 0  # among the rules that match one line; below 0 for catch-alls
    blames_node: bool = False
    examples: tuple[str, ...] = ()
    counterexamples: tuple[str, ...] = ()
    origin: Rule | None = None

    @property
    def verdict(self) -> Verdict:
        return self.origin.verdict if self.origin else _VERDICTS.get(self.kind, "user")


class Rulebook:
    """Signatures in order of precedence."""

    def __init__(self, signatures: Sequence[Signature], *, exact: bool) -> None:
        self.signatures = signatures
        self._start = "^" if exact else r"(?:^|[\]|] )"
        self._options = re2.Options()
        self._options.log_errors = False
        self._options.never_nl = True
        self._options.max_mem = _DFA_MEMORY
        if not exact:
            self._options.case_sensitive = False
            self._options.encoding = re2.Options.Encoding.LATIN1  # ours are ASCII, and any byte is then a character

    def first_match(self, line: str) -> Signature | None:
        found = set(self._line_set.Match(line.encode()) or ())
        for index in sorted(found):
            if index < len(self.signatures) and self._exceptions.get(index) not in found:
                return self.signatures[index]
        return None

    def candidates(self, data: bytes) -> list[Signature]:
        """The signatures that may match a line of a block."""
        return [self.signatures[index] for index in self._block_set.Match(data) or ()]

    def position(self, signature: Signature, line: str) -> int:
        data = line.encode()
        found = re2.search(_either(signature.match).encode(), data, self._options)
        return len(data[: found.start()].decode(errors="ignore")) if found else 0

    @functools.cached_property
    def _exceptions(self) -> dict[int, int]:
        """Where each signature's `unless` stands in the line set."""
        guarded = [index for index, signature in enumerate(self.signatures) if signature.unless]
        return {index: place for place, index in enumerate(guarded, len(self.signatures))}

    @functools.cached_property
    def _line_set(self) -> Any:
        patterns = [signature.match for signature in self.signatures]
        patterns += [self.signatures[index].unless for index in self._exceptions]
        return self._compile(_with_anchors(_either(each), self._start, "$") for each in patterns)

    @functools.cached_property
    def _block_set(self) -> Any:
        # In a block the lines still have their prefixes and line ends, so anchors must go.
        return self._compile(_with_anchors(_either(signature.match), "(?:)", "(?:)") for signature in self.signatures)

    def _compile(self, patterns: Iterable[str]) -> Any:
        compiled = re2.Set.SearchSet(self._options)
        for pattern in patterns:
            compiled.Add(pattern.encode())
        compiled.Compile()
        return compiled


@functools.cache
def built_in() -> Rulebook:
    signatures = []
    for layer in sorted(resources.files(__package__).joinpath("rules").iterdir(), key=lambda file: file.name):
        if layer.name.endswith(".toml"):
            signatures += msgspec.convert(tomllib.loads(layer.read_text("utf-8"))["rule"], list[Signature])
    # On one line the user's reason (a 401, a full /dev/shm) outranks the fault that it is wrapped in.
    signatures.sort(key=lambda signature: (-signature.priority, _PRECEDENCE.get(signature.kind, 0)))
    return Rulebook(signatures, exact=False)


@functools.lru_cache(maxsize=4)
def configured(rules: tuple[Rule, ...]) -> Rulebook:
    return Rulebook([_signature(rule) for rule in rules], exact=True)


def _signature(rule: Rule) -> Signature:
    options = re2.Options()
    options.log_errors = False
    try:
        re2.compile(rule.match, options)
    except re2.error:
        raise InputError(f"rule {rule.cause!r}: match = {rule.match!r} is not a valid RE2 pattern") from None
    explanation = f"The log matches the configured rule {rule.cause!r}."
    return Signature(rule.cause, "configured", explanation, (rule.match,), blames_node=rule.blame_node, origin=rule)


def _either(patterns: Sequence[str]) -> str:
    return "|".join(patterns)


def _with_anchors(pattern: str, start: str, end: str) -> str:
    return _ANCHOR.sub(lambda found: found[1] or (start if found[0] in ("^", r"\A") else end), pattern)
