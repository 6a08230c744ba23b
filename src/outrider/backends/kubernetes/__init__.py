"""Kubernetes, by plain Jobs: one per attempt, with no operator and no filesystem shared with the runner."""

from outrider.backends.kubernetes.backend import KubernetesBackend

__all__ = ["KubernetesBackend"]
