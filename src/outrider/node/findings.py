"""What the agent gathers about the job: its metrics, its checkpoints, its files, its stacks."""

from __future__ import annotations

import json
import os
import subprocess
from contextlib import suppress

from .processes import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence
    from typing import Any

_MOST_METRICS = 1000
_MOST_CHECKPOINT_FILES = 5000
_FILE_PIECE = 6000  # once encoded, still under the 16 kB at which container runtimes split a line
_MOST_FILE_BYTES = 4 << 20  # compressed; Kubernetes rotates a log at 10 MiB


def summarise_metrics(path: str) -> dict[str, dict[str, Any]]:
    """Fold the `[name, value]` lines that `outrider.current.metric` wrote. Non-finite results become None."""
    series: dict[str, dict[str, Any]] = {}
    with suppress(OSError), open(path, "rb") as lines:
        for line in lines:
            try:
                name, value = json.loads(line)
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
    import zlib

    room = _MOST_FILE_BYTES
    paths = (glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True) for pattern in patterns)
    for path in filter(os.path.isfile, dict.fromkeys(path for found in paths for path in sorted(found))):
        name = os.path.relpath(path, folder)
        with open(path, "rb") as file:
            packed = zlib.compress(file.read()) if os.path.getsize(path) < 50 * _MOST_FILE_BYTES else None
        if packed is None or len(packed) > room:
            warn(f"{name} stays behind: at most {_MOST_FILE_BYTES >> 20} MiB of compressed files come back")
            continue
        room -= len(packed)
        starts = range(0, len(packed), _FILE_PIECE)
        for index, start in enumerate(starts):
            data = base64.b64encode(packed[start : start + _FILE_PIECE]).decode()
            yield {"path": name, "piece": index, "pieces": len(starts), "data": data}


def save_stacks(pids: Sequence[int], path: str, environ: Mapping[str, str]) -> bool:
    """Dump every Python process with py-spy, where that is installed."""
    import shutil

    spy = shutil.which("py-spy", path=environ.get("PATH"))
    pythons = [pid for pid in pids if b"python" in read_proc(pid, "maps")]
    if not spy or not pythons:
        return False
    with open(path, "ab") as file:
        for pid in pythons[:32]:
            with suppress(subprocess.TimeoutExpired):
                subprocess.run([spy, "dump", "--pid", str(pid)], stdout=file, stderr=file, timeout=10)
    return True
