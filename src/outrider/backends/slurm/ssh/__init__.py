"""Slurm through a login node, for a runner that shares no filesystem with the cluster."""

from outrider.backends.slurm.ssh.site import SshSite

__all__ = ["SshSite"]
