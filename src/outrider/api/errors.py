"""How a job that did not pass reaches Python code."""

from outrider.model.errors import InfraError, OutriderError


class JobFailed(OutriderError):  # noqa: N818
    """A job failed through its own code, configuration or limits, or was cancelled."""


class NoCapacity(InfraError):  # noqa: N818
    """No slot or no machines came in time. Whatever was submitted has been stopped."""
