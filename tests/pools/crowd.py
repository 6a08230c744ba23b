"""One node of the lock-blind test: workers that take turns, and a parent that kills some at random moments."""

import os
import random
import signal
import sys
import time

from outrider.api.slots import slot

SIZE, WORKERS, TURNS, KILLS = 5, 16, 6, 5


def note(log, *words):
    with open(log, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def start(store, log, name):
    if pid := os.fork():
        return pid
    status = 1
    try:
        dice = random.Random(name)
        for turn in range(TURNS):
            units = dice.randint(1, 3)
            with slot("p", units=units, size=SIZE, store=store):
                note(log, "in", name, units)
                time.sleep(0.02)
                if turn == 1 and name.endswith("3"):
                    note(log, "killed", name, 0)
                    os.kill(os.getpid(), signal.SIGKILL)
                note(log, "out", name, 0)
        note(log, "done", name, 0)
        status = 0
    finally:
        os._exit(status)


def main(node, store, log):
    workers = {f"{node}{number}": start(store, log, f"{node}{number}") for number in range(WORKERS)}
    for name in list(workers)[4 : 4 + KILLS]:
        time.sleep(0.2)
        note(log, "killed", name, 0)
        os.kill(workers[name], signal.SIGKILL)
    for pid in workers.values():
        os.waitpid(pid, 0)
    with slot("p", units=SIZE, size=SIZE, store=store):
        note(log, "in", node, SIZE)
        note(log, "out", node, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
