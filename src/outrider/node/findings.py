"""What the agent gathers about the job: its metrics, its checkpoints, its files, its stacks."""

from __future__ import annotations

import os

from . import quickjson
from .lean import suppress
from .processes import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence
    from typing import Any

_MOST_METRICS = 1000
_MOST_CHECKPOINT_FILES = 5000
_FILE_PIECE = 6000  # once encoded, still under the 16 kB at which container runtimes split a line
_ENVELOPE = 200  # what a message adds to the smallest file
_MOST_MISFITS = 20  # after so many files that are too large, the rest are not tried
_MOST_FILE_BYTES = 4 << 20  # compressed; Kubernetes rotates a log at 10 MiB


def summarise_metrics(path: str) -> dict[str, dict[str, Any]]:
    """Fold the `[name, value]` lines that `outrider.current.metric` wrote. Non-finite results become None."""
    series: dict[str, dict[str, Any]] = {}
    with suppress(OSError), open(path, "rb") as lines:
        for line in lines:
            try:
                name, value = quickjson.loads(line)
                name, value = str(name), float(value)
            except (ValueError, TypeError):
                continue
            if name not in series and len(series) >= _MOST_METRICS:
                continue
            seen = series.setdefault(name, {"min": value, "max": value, "total": 0.0, "count": 0})
            seen.update(last=value, total=seen["total"] + value, count=seen["count"] + 1)
            # With the value first, a NaN comes out; after that, the total remembers it.
            seen.update(min=min(value, seen["min"]), max=max(value, seen["max"]))
            if seen["total"] != seen["total"]:
                seen["min"] = seen["max"] = seen["total"]
    return {
        name: {key: value if value - value == 0 else None for key, value in seen.items()}
        for name, seen in series.items()
    }


def disk_is_full(descriptor: int) -> bool:
    """False for a pipe or a socket, which have no blocks at all."""
    with suppress(OSError):
        disk = os.fstatvfs(descriptor)
        return bool(disk.f_blocks) and not (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail)
    return False


def checkpoint_fingerprint(folder: str) -> int:
    """Changes whenever something is saved. Breadth first, so that a huge tree still shows its newest step."""
    seen: list[tuple[str, int, int]] = []
    folders = [folder]
    for current in folders:
        with suppress(OSError), os.scandir(current) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                seen.append((entry.path, status.st_size, status.st_mtime_ns))
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
        if len(seen) > _MOST_CHECKPOINT_FILES:
            break
    return hash(frozenset(seen))


def file_pieces(folder: str, patterns: Sequence[str], warn: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """The matching files as `file` messages."""
    import base64
    import glob

    room = _MOST_FILE_BYTES
    left_behind: list[str] = []
    paths = (glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True) for pattern in patterns)
    for path in filter(os.path.isfile, dict.fromkeys(path for found in paths for path in sorted(found))):
        name = os.path.relpath(path, folder)
        packed = _packed(path, room) if len(left_behind) < _MOST_MISFITS else None
        if packed is None:
            left_behind.append(name)
            continue
        room -= len(packed) + _ENVELOPE
        starts = range(0, len(packed), _FILE_PIECE)
        for index, start in enumerate(starts):
            data = base64.b64encode(packed[start : start + _FILE_PIECE]).decode()
            yield {"path": name, "piece": index, "pieces": len(starts), "data": data}
    if left_behind:
        more = f" (and {len(left_behind) - 1} more)" if len(left_behind) > 1 else ""
        warn(f"{left_behind[0]}{more} stays behind: at most {_MOST_FILE_BYTES >> 20} MiB of compressed files come back")


def _packed(path: str, room: int) -> bytes | None:
    """None if it cannot be read or will not fit, which is found out without holding a large file in memory."""
    import zlib

    packer, packed = zlib.compressobj(), b""
    with suppress(OSError), open(path, "rb") as file:
        if os.path.getsize(path) > 50 * room:
            return None
        while len(packed) <= room and (block := file.read(1 << 20)):
            packed += packer.compress(block)
        packed += packer.flush()
        return packed if len(packed) <= room else None
    return None


def save_stacks(pids: Sequence[int], path: str, environ: Mapping[str, str]) -> bool:
    """Dump every Python process with py-spy, where that is installed."""
    import shutil
    import subprocess

    spy = shutil.which("py-spy", path=environ.get("PATH"))
    pythons = [pid for pid in pids if b"python" in read_proc(pid, "maps")]
    if not spy or not pythons:
        return False
    with open(path, "ab") as file:
        for pid in pythons[:32]:
            with suppress(subprocess.TimeoutExpired):
                subprocess.run([spy, "dump", "--pid", str(pid)], stdout=file, stderr=file, timeout=10)
    return True
