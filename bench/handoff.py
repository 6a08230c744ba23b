"""How long a slot stays idle between one holder's release and the next one's entry.

    python bench/handoff.py [--waiters 32] [--turns 8] [--hold 0.05] [--store FOLDER] [--json]

Each waiter is a process that takes the only slot, holds it, and at once asks again.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time

from outrider.api.slots import slot


def take_turns(number, store, turns, hold, start, results):
    dice, spans = random.Random(number), []
    logging.getLogger("outrider").setLevel(logging.ERROR)
    start.wait()
    for _ in range(turns):
        with slot("handoff", size=1, store=store):
            entered = time.monotonic()
            time.sleep(dice.uniform(0.5, 1.5) * hold)  # uneven, so that it keeps no step with the polling
            spans.append((entered, time.monotonic(), number))
    results.put(spans)


def measure(waiters=32, turns=8, hold=0.05, store=None):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["OUTRIDER_STATE_DIR"] = scratch
        start, results = multiprocessing.Barrier(waiters + 1), multiprocessing.Queue()
        processes = [
            multiprocessing.Process(target=take_turns, args=(number, store, turns, hold, start, results), daemon=True)
            for number in range(waiters + 1)  # one more, to hold the slot
        ]
        for process in processes:
            process.start()
        spans = sorted(span for _ in processes for span in results.get(timeout=3600))
        for process in processes:
            process.join()
    gaps = sorted(1000 * (after[0] - before[1]) for before, after in itertools.pairwise(spans))
    if gaps[0] < 0:
        raise SystemExit("two processes held the slot at once")
    return {
        "waiters": waiters,
        "handoffs": len(gaps),
        "median_ms": round(statistics.median(gaps), 1),
        "p95_ms": round(gaps[int(0.95 * len(gaps))], 1),
        "max_ms": round(gaps[-1], 1),
        "most_turns_between_own": longest_wait(spans),
    }


def longest_wait(spans):
    """In a fair line, that is the number of waiters."""
    last, longest = {}, 0
    for turn, (*_, number) in enumerate(spans):
        longest = max(longest, turn - last.get(number, -1) - 1)
        last[number] = turn
    return longest


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--waiters", type=int, default=32)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--hold", type=float, default=0.05, help="seconds, on average")
    parser.add_argument("--store", help="default: a temporary folder")
    parser.add_argument("--json", action="store_true")
    options = vars(parser.parse_args())
    as_json = options.pop("json")
    figures = measure(**options)
    print(json.dumps(figures) if as_json else "\n".join(f"{name:24}{value}" for name, value in figures.items()))


if __name__ == "__main__":
    main()
