"""Errors that are shown to the user as they are, with no traceback, and the exit statuses."""

EXIT_PASSED = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INFRA = 75  # EX_TEMPFAIL in sysexits.h


class OutriderError(Exception):
    """Base of every error that Outrider raises on purpose. The message names the cause and the fix."""

    exit_code = EXIT_FAILED


class InputError(OutriderError):
    """What was asked for is wrong, and nothing was submitted."""

    exit_code = EXIT_BAD_INPUT


class InfraError(OutriderError):
    """A scheduler, a store or a disk failed. The same call may work later."""

    exit_code = EXIT_INFRA
