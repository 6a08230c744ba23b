"""What the figures were taken on."""

import os
import platform
import re
from pathlib import Path

from bench.environments import PEERS, ROOT
from bench.processes import output_of


def describe(scratch: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    filesystem = output_of(["df", "--output=fstype", scratch]).split()[-1]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, "
        f"{filesystem}, {platform.freedesktop_os_release()['PRETTY_NAME']}, Python {platform.python_version()}.\n"
        f"Peers: {', '.join(f'`{pin}`' for pin in PEERS.values())}."
    )


def commit() -> str:
    changed = output_of(["git", "-C", ROOT, "status", "--porcelain", "src", "pyproject.toml"])
    return output_of(["git", "-C", ROOT, "rev-parse", "--short", "HEAD"]).strip() + " with changes" * bool(changed)
