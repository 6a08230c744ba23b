"""The names of the back ends. Nothing here imports one."""

import functools
import sys

BUILT_IN = ("local", "slurm", "kubernetes", "ray", "sagemaker")


def is_backend(name: str) -> bool:
    return name in BUILT_IN or name in backend_names()


def backend_names() -> tuple[str, ...]:
    return _names_on(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _names_on(path: tuple[str, ...]) -> tuple[str, ...]:
    """Slow, since it reads every installed package's metadata. A new `path` may bring new packages."""
    from importlib.metadata import entry_points

    return tuple(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group="outrider.backends").names)]))
