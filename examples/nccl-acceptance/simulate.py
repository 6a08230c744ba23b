"""Print made-up figures in the layout of nccl-tests. A job is slow if one of its nodes is in SLOW_NODES."""

import os
import random
import re

HEALTHY, SLOW = 370.0, 120.0  # bus bandwidth in GB/s, with large messages
HALF_SPEED_SIZE = 16 << 20
RANKS = 16


def main() -> None:
    job = os.environ["OUTRIDER_JOB"]  # such as "pairs[n1,n3]"
    nodes = set(re.split(r"[\[\],]", job)[1:])
    noise = random.Random(job)
    peak = (SLOW if nodes & set(os.environ["SLOW_NODES"].split(",")) else HEALTHY) * noise.uniform(0.98, 1.02)

    print("# Simulated: no GPU was used")
    print("#       size       count   type  redop  root      time   algbw   busbw  #wrong")
    rates = []
    for size in (1 << power for power in range(13, 34)):
        busbw = peak * size / (size + HALF_SPEED_SIZE) * noise.uniform(0.99, 1.01)
        algbw = busbw * RANKS / (2 * (RANKS - 1))
        microseconds = size / algbw / 1000
        print(f"{size:12} {size // 4:11}  float    sum    -1 {microseconds:9.1f} {algbw:7.2f} {busbw:7.2f}       0")
        rates.append(busbw)
    print("# Out of bounds values : 0 OK")
    print(f"# Avg bus bandwidth    : {sum(rates) / len(rates):.3f}")


if __name__ == "__main__" and os.environ["OUTRIDER_NODE_RANK"] == "0":
    main()
