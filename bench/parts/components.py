"""The benchmarks of single components, each a script that also runs by itself."""

import json
import re

from bench.context import Bench
from bench.environments import ROOT
from bench.processes import BenchError
from bench.tables import Row, Target, number, targets_table


def explain(bench: Bench) -> str:
    megabytes = bench.size(1000)
    output = _script(bench, "explain.py", f"--megabytes={megabytes}")
    logs = re.findall(r"^(\w+) .* (\d+) MB/s .* (\d+) MB peak$", output, re.MULTILINE)
    if not logs:
        raise BenchError(f"explain.py printed no figures: {output}")
    rows = [
        Row(
            f"`explain` on {megabytes:,} MB, {kind}: speed",
            f"{speed} MB/s",
            "",
            Target(int(speed), "at least", 100, "MB/s"),
        )
        for kind, speed, _ in logs
    ]
    peak = max(int(peak) for *_, peak in logs)
    rows.append(Row("The highest peak of memory", f"{peak} MB", "", Target(peak, "under", 200, "MB")))
    return targets_table(rows, judged=bench.full_size)


def handoff(bench: Bench) -> str:
    figures = json.loads(_script(bench, "handoff.py", "--json", f"--waiters={bench.size(32)}"))
    middle, high = figures["median_ms"], figures["p95_ms"]
    work = f"{figures['handoffs']} hand-offs among {figures['waiters']} waiters"
    row = Row(work, f"{number(middle)} ms; 95% within {number(high)} ms", "", Target(middle, "under", 50, "ms"))
    return targets_table([row], judged=bench.full_size)


def _script(bench: Bench, name: str, *arguments: str) -> str:
    command = bench.command(["python", ROOT / "bench" / name, *arguments], active=bench.outrider)
    command.seconds()
    return command.output.read_text()
