"""Ray, through its Jobs API. This side needs no Ray; `driver` is what runs on the cluster."""

from outrider.backends.ray.backend import RayBackend

__all__ = ["RayBackend"]
