from __future__ import annotations

FAILED = 1
BAD_INPUT = 2
TRY_AGAIN = 75
TIMED_OUT = 124


class WorkspaceError(Exception):
    def __init__(self, message: str, exit_code: int = FAILED, output: str = "") -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.output = output  # the build's last lines, for waiters, whose own logs lack them


class StoppedError(WorkspaceError):
    """Says nothing about the workspace, so a waiter takes over instead of reporting it."""
