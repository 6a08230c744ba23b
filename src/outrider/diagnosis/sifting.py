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
    by_pattern: dict[Pattern, list[Numbered]] = defaultdict(list)
    for newest in enumerate(blocks):
        tail.append(newest)
        if len(tail) <= _TAIL:
            continue
        numbered = tail.popleft()
        for book in books:
            for pattern in book.candidates(numbered[1]):
                kept = by_pattern[pattern]
                if len(kept) == 2 * _BLOCKS_AT_EACH_END:
                    del kept[_BLOCKS_AT_EACH_END]
                kept.append(numbered)
    return sorted(dict(itertools.chain(*by_pattern.values(), tail)).items())
