"""The workspace's build: it stands for compiling kernels or indexing a corpus."""

import json
import math
import random

chance = random.Random(0)
points = [(chance.uniform(-1, 1), chance.uniform(-1, 1)) for _ in range(4096)]
with open("data.json", "w") as file:
    json.dump([(x, y, math.sin(2 * x) * y) for x, y in points], file)
