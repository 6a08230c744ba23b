"""The throwaway Slurm cluster of `lab/with slurm`, and the ways to break it."""

import math
import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.environments import ROOT
from bench.processes import output_of, stat_of, wait_until

NODES = 4
CPUS_PER_NODE = 32
_WAVE = 50


def is_here() -> bool:
    """These parts cancel all of the user's jobs and kill daemons, so no other cluster will do."""
    folder, configuration = os.environ.get("LAB_DIR"), os.environ.get("SLURM_CONF")
    return bool(folder and configuration and Path(configuration).resolve() == Path(folder, "etc/slurm.conf").resolve())


def version() -> str:
    return f"Slurm {output_of(['sinfo', '--version']).split()[-1]}"


def jobs(states: str = "PENDING,CONFIGURING,RUNNING,COMPLETING", under: Path | None = None) -> list[str]:
    """The ids of the jobs in those states whose working directory is under that folder."""
    listing = output_of(["squeue", "--noheader", "--array", f"--states={states}", "--format=%A %Z"])
    rows = (line.split(" ", 1) for line in listing.splitlines())
    return [job for job, folder in rows if under is None or Path(folder).is_relative_to(under)]


def wait_for_empty_queue() -> None:
    wait_until(lambda: not jobs(), "an empty queue")


@contextmanager
def cluster(room_for: int = 0) -> Iterator[None]:
    """Idle nodes, for that many jobs at once. Whatever the block does, it leaves the daemons up and the queue empty."""
    cpus = math.ceil(room_for / NODES)
    settings = {"LAB_CPUS": str(cpus), "LAB_PATIENT": "1"} if cpus > CPUS_PER_NODE else {}
    _script("up", settings)
    try:
        yield
    finally:
        _script("start", settings)
        cancel_all()


def cancel_all() -> None:
    """In waves. Each job that ends has all of /proc read, so a thousand at once would choke the machine."""
    output_of(["scancel", "--me", "--state=PENDING"])
    while left := output_of(["squeue", "--noheader", "--array", "--format=%i"]).split():
        output_of(["scancel", *left[:_WAVE]])
        wait_until(lambda: not jobs("COMPLETING"), "cancelled jobs to end", every=0.5)


@contextmanager
def only_node(node: str) -> Iterator[None]:
    others = ",".join(name for number in range(1, NODES + 1) if (name := f"n{number}") != node)
    output_of(["scontrol", "update", f"NodeName={others}", "State=DRAIN", "Reason=benchmark"])
    try:
        yield
    finally:
        output_of(["scontrol", "update", f"NodeName={others}", "State=RESUME"])


@contextmanager
def controller_frozen() -> Iterator[None]:
    pid = _daemon("slurmctld")
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def controller_stopped() -> Iterator[None]:
    os.kill(_daemon("slurmctld"), signal.SIGTERM)
    try:
        yield
    finally:
        _script("start", {})


def crash(node: str, job_pids: Iterable[int]) -> None:
    """As in a power cut: slurmd, and each job with its slurmstepd, die before any can see another go."""
    parents = _parents()
    doomed = [_step_daemon(pid, parents) for pid in job_pids]
    for ancestor in doomed:  # it grows, until it holds all their descendants
        doomed.extend(pid for pid, parent in parents.items() if parent == ancestor)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in [_daemon(node), *doomed]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def _step_daemon(pid: int, parents: dict[int, int]) -> int:
    while Path(f"/proc/{pid}/comm").read_text().strip() != "slurmstepd":
        pid = parents[pid]
    return pid


def _parents() -> dict[int, int]:
    parents = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            parents[pid] = int(stat_of(pid)[1])
    return parents


def _daemon(name: str) -> int:
    return int(Path(os.environ["LAB_DIR"], "run", f"{name}.pid").read_text())


def _script(action: str, settings: Mapping[str, str]) -> None:
    output_of([ROOT / "lab/slurm.sh", action, os.environ["LAB_DIR"], str(NODES)], {**os.environ, **settings})
