"""Pick the blocks of a large log that are worth reading line by line, which is far slower than sifting them."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from outrider.diagnosis.blocks import Block
from outrider.diagnosis.rulebook import Pattern, Rulebook

_TAIL = 16  # blocks at the end of a log, which are always read
_BLOCKS_AT_EACH_END = 2  # before those, the first and the last blocks in which each pattern may match

Numbered = tuple[int, Block]


def worth_reading(blocks: Iterable[Block], books: Sequence[Rulebook]) -> list[Numbered]:
    tail: deque[Numbered] = deque()
    first: dict[Pattern, list[Numbered]] = defaultdict(list)
    last: dict[Pattern, deque[Numbered]] = defaultdict(lambda: deque(maxlen=_BLOCKS_AT_EACH_END))
    for newest in enumerate(blocks):
        tail.append(newest)
        if len(tail) <= _TAIL:
            continue
        numbered = tail.popleft()
        for book in books:
            for pattern in book.candidates(numbered[1]):
                (first if len(first[pattern]) < _BLOCKS_AT_EACH_END else last)[pattern].append(numbered)
    kept = dict(itertools.chain(*first.values(), *last.values(), tail))
    return sorted(kept.items())
