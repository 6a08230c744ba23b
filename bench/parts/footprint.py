"""What it costs to have the tool at all: its start-up and its install."""

from bench import environments
from bench.context import Bench
from bench.tables import Row, Target, beside, race, ratio, spread, targets_table

_STARTS_PER_REPEAT = 5


def start_up(bench: Bench) -> str:
    commands = {
        "Outrider": bench.command(["outrider", "--help"], active=bench.outrider),
        "`python -c pass`": bench.command(["python", "-c", "pass"], active=bench.outrider),
        "ReFrame": bench.command(["reframe", "--help"], active=environments.peer("ReFrame")),
        "Snakemake": bench.command(["snakemake", "--help"], active=environments.peer("Snakemake")),
    }
    for command in commands.values():
        command.seconds()  # fills the page cache
    times = bench.interleave({name: command.seconds for name, command in commands.items()}, _STARTS_PER_REPEAT)
    target = Target(ratio(times["Outrider"], times["ReFrame"]), "under", 0.5, "× ReFrame")
    return targets_table([race("`--help`", times, target)], judged=bench.full_size)


def install(bench: Bench) -> str:
    peers = {name: environments.peer(name) for name in environments.PEERS}
    size, count = bench.outrider.megabytes(), bench.outrider.packages()
    sizes = beside([size], {name: [peer.megabytes()] for name, peer in peers.items()}, "MB")
    counts = beside([count], {name: [peer.packages()] for name, peer in peers.items()}, "packages")
    rows = [
        Row("Base install, size", spread([size], "MB"), sizes, Target(size, "under", 40, "MB")),
        Row("Base install, packages", spread([count], "packages"), counts, Target(count, "under", 20, "packages")),
    ]
    return targets_table(rows, judged=bench.full_size)
