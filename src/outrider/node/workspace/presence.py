"""Telling whether a builder still lives."""

from __future__ import annotations

import os
import threading
from contextlib import contextmanager, suppress

from ..processes import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping
    from typing import Any

_BEAT_INTERVAL = 1.0


def this_process() -> dict[str, Any]:
    return {"host": os.uname().nodename, "pid": os.getpid(), "pid_space": _pid_space(), "born": _birth(os.getpid())}


def is_alive(process: Mapping[str, Any]) -> bool | None:
    """None where this machine or container cannot tell."""
    if not process["pid_space"] or process["pid_space"] != _pid_space():
        return None
    try:
        os.kill(process["pid"], 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's, which /proc may hide
        return None
    return bool(_birth(process["pid"]) == process["born"])


@contextmanager
def beating(path: str) -> Iterator[None]:
    """Keep changing the file's content, for those who cannot see this process."""
    over = threading.Event()

    def beat() -> None:
        with open(path, "w") as file:
            file.write(os.urandom(8).hex())

    def keep_beating() -> None:
        while not over.wait(_BEAT_INTERVAL):
            with suppress(OSError):
                beat()

    beat()
    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _pid_space() -> str:
    try:
        return read_proc("sys", "kernel/random/boot_id").decode().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _birth(pid: int) -> str:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    return fields[19].decode() if fields and fields[0] not in (b"Z", b"X") else ""
