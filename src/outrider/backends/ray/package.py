"""The zip that Ray unpacks on every node: the scenario's folder, the node agent and the driver."""

import fnmatch
import hashlib
import io
import os
import stat
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from outrider.backends.common import bundle
from outrider.model.errors import InputError

SCENARIO_FOLDER = "scenario"  # not at the top, where the user's modules would hide the driver's imports

MOST_BYTES = 80 << 20  # Ray's dashboard takes no request over 100 MiB
MOST_FILES = 20_000

_NEVER_SHIPPED = frozenset({".git", "__pycache__"})
_MARKS_OF_CLUTTER = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


class Package(NamedTuple):
    uri: str
    content: bytes


def build_package(run_id: str, folder: Path, excludes: Sequence[str], outputs: Collection[Path]) -> Package:
    """`outputs` are folders that jobs write to. Each run has a package of its own, since jobs write in it too."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as packed:
        for name, source in _our_code().items():
            packed.writestr(zipfile.ZipInfo(f"outrider/{name}"), source, zipfile.ZIP_DEFLATED)
        packed.writestr(zipfile.ZipInfo(f"{SCENARIO_FOLDER}/"), b"")
        try:
            for name in _within_limits(folder, _walk(folder, excludes, outputs)):
                packed.write(folder / name, f"{SCENARIO_FOLDER}/{name}")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot ship {folder} to Ray: {error}; leave that file out with `ray.excludes`") from None
    content = buffer.getvalue()
    return Package(f"gcs://outrider_{run_id}_{hashlib.sha256(content).hexdigest()[:16]}.zip", content)


def _our_code() -> dict[str, bytes]:
    driver = sorted(Path(__file__).with_name("driver").glob("*.py"))
    return {
        **dict.fromkeys(("__init__.py", "backends/__init__.py", "backends/ray/__init__.py"), b""),
        **{f"node/{name}": source for name, source in bundle.sources().items()},
        **{f"backends/ray/driver/{path.name}": path.read_bytes() for path in driver},
    }


def _within_limits(folder: Path, entries: Iterator[tuple[str, int]]) -> list[str]:
    names: list[str] = []
    total = 0
    sizes: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for name, size in entries:
        names.append(name)
        total += size
        sizes[name.partition("/")[0]] += size
        counts[name.partition("/")[0]] += 1
        if total > MOST_BYTES or len(names) > MOST_FILES:
            limit, shares = (
                (f"{MOST_BYTES >> 20} MiB", sizes) if total > MOST_BYTES else (f"{MOST_FILES} files", counts)
            )
            raise InputError(
                f"{folder} is too large to ship to Ray: over {limit}, with the most in {shares.most_common(1)[0][0]}. "
                "Leave things out with `ray.excludes` on the cluster, or move the scenario to a folder of its own"
            )
    return names


def _walk(folder: Path, excludes: Sequence[str], outputs: Collection[Path]) -> Iterator[tuple[str, int]]:
    """Names and sizes. Links are followed, since Ray would not restore them."""
    skipped = {path.resolve() for path in outputs}
    pending = [("", {folder.resolve()})]
    for prefix, above in pending:
        for entry in sorted(os.listdir(folder / prefix)):
            name, path = prefix + entry, folder / prefix / entry
            if entry in _NEVER_SHIPPED or _is_excluded(name, excludes) or not path.exists():
                continue
            status = path.stat()
            if stat.S_ISREG(status.st_mode):
                yield name, status.st_size
            elif stat.S_ISDIR(status.st_mode) and path.resolve() not in above | skipped and not _is_clutter(path):
                yield name, 0
                pending.append((f"{name}/", above | {path.resolve()}))


def _is_excluded(name: str, excludes: Sequence[str]) -> bool:
    """As in .gitignore, a pattern with a slash before its end is a path from the top; any other is a name."""
    return any(
        fnmatch.fnmatchcase(name if "/" in pattern.rstrip("/") else name.rpartition("/")[2], pattern.strip("/"))
        for pattern in excludes
    )


def _is_clutter(folder: Path) -> bool:
    is_run_folder = (folder / "debug.log").exists() and (folder / "journal").is_dir()
    return is_run_folder or any((folder / mark).exists() for mark in _MARKS_OF_CLUTTER)
