"""Starting a command as the leader of a new session. Both ways raise as `subprocess.Popen` does."""

from __future__ import annotations

import os

from .lean import signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import NoReturn, Protocol

    class Child(Protocol):
        pid: int

        def poll(self) -> int | None: ...
        def wait(self) -> int: ...

    # The arguments, the environment, the working directory, the output, and whether to close all other descriptors.
    Spawn = Callable[[Sequence[str], Mapping[str, str], str | None, int, bool], Child]


def by_subprocess(
    arguments: Sequence[str], environ: Mapping[str, str], cwd: str | None, output: int, close_fds: bool
) -> Child:
    """The cheaper way for each command."""
    import subprocess

    return subprocess.Popen(
        arguments,
        env=environ,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
        close_fds=close_fds,
    )


def by_fork(
    arguments: Sequence[str], environ: Mapping[str, str], cwd: str | None, output: int, close_fds: bool
) -> Child:
    """For an agent that runs one job: a fork costs a tenth of what it costs to import `subprocess`."""
    complaints, complain = os.pipe()  # an exec closes it, so silence is success
    with open(complaints, "rb") as complaint:
        try:
            child = _Forked(os.fork() or _become(arguments, environ, cwd, output, close_fds, complain))
        finally:
            os.close(complain)
        number, _, detail = os.fsdecode(complaint.read()).partition(" ")
    if not number:
        return child
    child.wait()
    raise OSError(int(number), os.strerror(int(number)), detail) if int(number) else ValueError(detail)


def _become(
    arguments: Sequence[str], environ: Mapping[str, str], cwd: str | None, output: int, close_fds: bool, complain: int
) -> NoReturn:
    culprit = cwd
    try:
        if cwd is not None:
            os.chdir(cwd)
        culprit = arguments[0]
        os.setsid()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        for target, source in ((1, output), (2, output), (0, os.open(os.devnull, os.O_RDONLY))):
            os.dup2(source, target)
        if close_fds:
            _close_all_but(complain)
        os.execvpe(arguments[0], list(arguments), environ)
    except OSError as error:
        os.write(complain, os.fsencode(f"{error.errno} {culprit}"))
    except Exception as error:
        os.write(complain, f"0 {error}".encode(errors="replace"))
    finally:
        os._exit(127)


def _close_all_but(kept: int) -> None:
    # Before Python 3.10 `closerange` tries each number up to the limit, which may be a billion.
    highest = max(map(int, os.listdir("/proc/self/fd"))) if os.path.isdir("/proc/self/fd") else 1023
    os.closerange(3, kept)
    os.closerange(kept + 1, highest + 1)


class _Forked:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._returncode: int | None = None

    def poll(self) -> int | None:
        self._reap(os.WNOHANG)
        return self._returncode

    def wait(self) -> int:
        while self._returncode is None:
            self._reap(0)
        return self._returncode

    def _reap(self, options: int) -> None:
        if self._returncode is None:
            ended, status = os.waitpid(self.pid, options)
            if ended:
                self._returncode = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
