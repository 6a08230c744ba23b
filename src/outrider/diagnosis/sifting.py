"""Pick the blocks of a large log that are worth reading line by line, which is a hundred times slower than sifting."""

import itertools
import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from outrider.diagnosis.blocks import Block
from outrider.diagnosis.rulebook import Pattern, Rulebook

_BATCH = 8  # blocks. The last two batches of a log are always read.
_BLOCKS_AT_EACH_END = 2  # before those, the first and the last blocks in which each pattern may match
_MAX_THREADS = 4

Numbered = tuple[int, Block]
_Sifted = list[tuple[Numbered, list[Pattern]]]


def worth_reading(blocks: Iterable[Block], books: Sequence[Rulebook]) -> list[Numbered]:
    tail: deque[list[Numbered]] = deque()
    first: dict[Pattern, list[Numbered]] = defaultdict(list)
    last: dict[Pattern, deque[Numbered]] = defaultdict(lambda: deque(maxlen=_BLOCKS_AT_EACH_END))
    for numbered, patterns in _sift_ahead(_all_but_tail(blocks, tail), books):
        for pattern in patterns:
            (first if len(first[pattern]) < _BLOCKS_AT_EACH_END else last)[pattern].append(numbered)
    kept = dict(itertools.chain(*first.values(), *last.values(), *tail))
    return sorted(kept.items())


def _all_but_tail(blocks: Iterable[Block], tail: deque[list[Numbered]]) -> Iterator[list[Numbered]]:
    numbered = enumerate(blocks)
    while batch := list(itertools.islice(numbered, _BATCH)):
        tail.append(batch)
        if len(tail) > 2:
            yield tail.popleft()


def _sift_ahead(
    batches: Iterable[list[Numbered]], books: Sequence[Rulebook]
) -> Iterator[tuple[Numbered, list[Pattern]]]:
    """RE2 lets go of the interpreter's lock, so it sifts while we read on."""
    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    pending: deque[Future[_Sifted]] = deque()
    with ThreadPoolExecutor(threads, "outrider-sift") as pool:
        for batch in batches:
            pending.append(pool.submit(_sift, batch, books))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _sift(batch: list[Numbered], books: Sequence[Rulebook]) -> _Sifted:
    return [(each, [found for book in books for found in book.candidates(each[1].data)]) for each in batch]
