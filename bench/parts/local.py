"""The cost of one job on this machine, and whether it grows with their number."""

from bench.context import Bench
from bench.processes import from_debian, output_of
from bench.tables import Row, Target, beside, race, ratio, spread, targets_table
from bench.tools import Batch, Outrider


def throughput(bench: Bench) -> str:
    few = bench.size(2000)
    many = 10 * few
    outrider, parallel = Outrider(bench, "-j", "2"), from_debian("parallel")
    numbers = bench.folder() / "numbers"
    numbers.write_text("".join(f"{number}\n" for number in range(few)))
    times = bench.interleave(
        {
            "Outrider": lambda: outrider.seconds(Batch("true", few), bench.folder()),
            "xargs": lambda: bench.command(["xargs", "-P2", "-n1", "-a", numbers, "true"]).seconds(),
            "GNU parallel": lambda: bench.command([parallel, "-j2", "--joblog=log", "-a", numbers, "true"]).seconds(),
            "ten times the jobs": lambda: outrider.seconds(Batch("true", many), bench.folder()),
        }
    )
    short, long = times["Outrider"], times.pop("ten times the jobs")
    half = Target(ratio(short, times["GNU parallel"]), "at most", 0.5, "× GNU parallel")
    linear = Target(ratio(long, short), "at most", 11, f"× the time of {few:,}")
    rows = [
        race(f"{few:,} local jobs of `true`, 2 at a time", times, half),
        Row(f"{many:,} of them", spread(long), beside(long, {f"{few:,} jobs": short}), linear),
    ]
    version = output_of([parallel, "--version"]).splitlines()[0]
    return f"{targets_table(rows, judged=bench.full_size)}\n\n{version}."
