"""The speed and the memory of `outrider explain` on large logs: python bench/explain.py [--megabytes N]

Each log has one ECC error in its middle, and a run that does not find it on the right line fails.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

FAULT = b"[rank5]: RuntimeError: CUDA error: uncorrectable ECC error encountered\n"


def training(rng: random.Random) -> str:
    step, rank = rng.randrange(10**6), rng.randrange(512)
    return rng.choice(
        [
            f"[rank{rank}]: step {step} | loss {rng.random() * 4:.4f} | lr {rng.random():.2e} | {step % 977} it/s\n",
            f"n{rank}:{step}:{step + 7} [{rank % 8}] NCCL INFO Channel {step % 32:02}/0 : {rank} -> 0 via NET/IB/1\n",
            f"2025-03-04 05:06:07,{step % 1000:03} INFO loader: read shard {rng.getrandbits(64):x} from /data/web\n",
        ]
    )


def warnings(rng: random.Random) -> str:
    return f"WARNING: shard {rng.getrandbits(32):x}: HTTP Error 503: Service Unavailable, retrying in 2 s\n"


def coloured(rng: random.Random) -> str:
    return f"\x1b[36m(Trainer pid={rng.randrange(10**5)})\x1b[0m {training(rng)}"


def one_line(rng: random.Random) -> str:
    return training(rng).replace("\n", " ")


def write_log(path: Path, line: Callable[[random.Random], str], megabytes: int) -> int:
    """Return the number of the line that holds the fault."""
    rng = random.Random(0)
    filler = "".join(line(rng) for _ in range(50_000)).encode()
    copies = max(1, megabytes * 10**6 // len(filler) // 2)
    with path.open("wb") as log:
        log.writelines([*[filler] * copies, FAULT, *[filler] * copies])
    return filler.count(b"\n") * copies + 1


def measure(path: Path, fault_line: int) -> str:
    began = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "outrider", "explain", "--json", path], stdout=subprocess.PIPE)
    answer = json.loads(child.stdout.read())
    usage = os.wait4(child.pid, 0)[2]
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    if (answer["cause"], answer["line"]) != ("gpu-ecc", fault_line):
        sys.exit(f"wrong answer: {answer}")
    size, peak = path.stat().st_size / 1e6, usage.ru_maxrss / 1e3
    return f"{size:6.0f} MB {size / wall:5.0f} MB/s {size / cpu:5.0f} MB per CPU second {peak:5.0f} MB peak"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    megabytes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        for line in (training, warnings, coloured, one_line):
            path = Path(folder, "job.log")
            print(f"{line.__name__:10}", measure(path, write_log(path, line, megabytes)), flush=True)


if __name__ == "__main__":
    main()
