"""What a log says about a failure, in time linear in its size and in bounded memory."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from outrider.diagnosis import rulebook, weighing
from outrider.diagnosis.blocks import Block
from outrider.diagnosis.clues import Collector
from outrider.diagnosis.rulebook import Kind, Rulebook, Signature
from outrider.model.plan import Rule
from outrider.model.records import Judgement

_TAIL_BLOCKS = 32  # the end of a log is always read line by line
_BLOCKS_AT_EACH_END = 3  # before that, the first and the last blocks in which each rule matches
_MAX_EVIDENCE = 400


class Finding(NamedTuple):
    judgement: Judgement
    kind: Kind = "remark"
    blames_node: bool = False

    @property
    def names_cause(self) -> bool:
        return self.kind not in ("remark", "symptom")


def examine(blocks: Iterable[Block], rules: Sequence[Rule] = ()) -> Finding:
    """Judge the log of something that failed."""
    ours = rulebook.built_in()
    theirs = rulebook.configured(tuple(rules)) if rules else None
    found = Collector(ours, theirs)
    expected = 0
    for index, block in _worth_reading(blocks, [ours, theirs] if theirs else [ours]):
        if index != expected:
            found.skip()
        expected = index + 1
        for number, line in block.lines():
            found.read(number, line)

    clue = weighing.decide(found)
    if clue is None:
        last, text = found.last_line or (None, "")
        explanation = "Nothing in the log points at the infrastructure."
        return Finding(Judgement("user", "exit", explanation, _excerpt(text, len(text)), last))
    signature = clue.signature
    book = theirs if theirs and signature.origin else ours
    evidence = _excerpt(clue.text, book.position(signature, clue.text))
    retries = signature.origin.retries if signature.origin else None
    judgement = Judgement(
        signature.verdict, signature.cause, signature.explanation, evidence, clue.line, retries=retries
    )
    return Finding(judgement, signature.kind, signature.blames_node)


def locate(evidence: str, blocks: Iterable[Block]) -> int | None:
    """The number of the first line that holds the evidence."""
    needle = quoted_part(evidence).encode()
    for block in blocks if needle else ():
        if (offset := block.data.find(needle)) >= 0:
            return block.line + block.data.count(b"\n", 0, offset)
    return None


def quoted_part(evidence: str) -> str:
    """The longest part of the evidence that stands in the log byte for byte."""
    return max(evidence.replace("…", "\ufffd").split("\ufffd"), key=len)


def _worth_reading(blocks: Iterable[Block], books: Sequence[Rulebook]) -> list[tuple[int, Block]]:
    tail: deque[tuple[int, Block]] = deque()
    first: dict[Signature, list[tuple[int, Block]]] = defaultdict(list)
    last: dict[Signature, deque[tuple[int, Block]]] = defaultdict(lambda: deque(maxlen=_BLOCKS_AT_EACH_END))
    for numbered in enumerate(blocks):
        tail.append(numbered)
        if len(tail) <= _TAIL_BLOCKS:
            continue
        older = tail.popleft()
        for book in books:
            for signature in book.candidates(older[1].data):
                (first if len(first[signature]) < _BLOCKS_AT_EACH_END else last)[signature].append(older)
    kept = {index: block for group in (*first.values(), *last.values(), tail) for index, block in group}
    return sorted(kept.items())


def _excerpt(text: str, position: int) -> str:
    """The line, or the part of a long one around `position`, with nothing that could drive a terminal."""
    if len(text) > _MAX_EVIDENCE:
        start = max(0, min(position - _MAX_EVIDENCE // 4, len(text) - _MAX_EVIDENCE))
        end = start + _MAX_EVIDENCE
        text = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
    return "".join(letter if letter.isprintable() or letter == "\t" else "\ufffd" for letter in text.strip())
