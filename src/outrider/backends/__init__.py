"""Translate between attempts and schedulers. Back ends are found by entry point, and loaded on first use."""

import importlib
from collections.abc import Mapping

from outrider.model.backend import Backend
from outrider.model.errors import InputError
from outrider.model.plan import Cluster

# Also declared as entry points; listed here because scanning those takes longer than starting a local run.
_BUILT_IN = {
    "local": "LocalBackend",
    "slurm": "SlurmBackend",
    "kubernetes": "KubernetesBackend",
    "ray": "RayBackend",
    "sagemaker": "SageMakerBackend",
}


def backend_names() -> list[str]:
    from importlib.metadata import entry_points

    return sorted({*_BUILT_IN, *entry_points(group="outrider.backends").names})


def load_backend(cluster: Cluster, environ: Mapping[str, str]) -> Backend:
    """The cluster's back end. Contacts nothing."""
    name = cluster.backend
    kind: type[Backend]
    try:
        if name in _BUILT_IN:
            kind = getattr(importlib.import_module(f"{__name__}.{name}"), _BUILT_IN[name])
        else:
            kind = _plugged_in(name)
    except ModuleNotFoundError as error:
        fix = f"run `pip install '.[{name}]'` in Outrider's clone" if name in _BUILT_IN else "install it"
        raise InputError(f"the {name} back end needs the package `{error.name}`; {fix}") from error
    return kind(cluster, environ)


def _plugged_in(name: str) -> type[Backend]:
    from importlib.metadata import entry_points

    for point in entry_points(group="outrider.backends", name=name):
        kind: type[Backend] = point.load()
        return kind
    raise InputError(f"unknown back end `{name}`; choose from {', '.join(backend_names())}")
