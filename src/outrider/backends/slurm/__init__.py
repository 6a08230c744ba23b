"""Slurm. Results come from exit records on a shared filesystem; the scheduler is asked only what it alone knows."""

from outrider.backends.slurm.backend import SlurmBackend

__all__ = ["SlurmBackend"]
