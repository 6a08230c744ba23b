"""The names of the back ends. Nothing here imports one."""

import functools

BUILT_IN = ("local", "slurm", "kubernetes", "ray", "sagemaker")


def is_backend(name: str) -> bool:
    return name in BUILT_IN or name in backend_names()


@functools.cache
def backend_names() -> tuple[str, ...]:
    """Slow, since it reads every installed package's metadata."""
    from importlib.metadata import entry_points

    return tuple(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group="outrider.backends").names)]))
