"""Running Slurm's commands."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from typing import Mapping, Sequence

_NOT_FOUND = 127
_LOGIN_TIMEOUT = 30.0
_DUMP_MARK = b"outrider-environment:"


class Commands:
    def __init__(self) -> None:
        self._environ = dict(os.environ)

    def greet(self, dropped: Sequence[str], kept: Sequence[str]) -> str:
        """Settle the environment, less the variables that start with `dropped`. Returns the home folder."""
        if shutil.which("sbatch") is None:  # many sites put Slurm on the PATH of login shells only
            self._environ = self._after_login() or self._environ
        self._environ = {
            name: value for name, value in self._environ.items() if name in kept or not name.startswith(tuple(dropped))
        }
        return os.path.expanduser("~")

    def run(
        self, arguments: Sequence[str], timeout: float, stdin: bytes, variables: Mapping[str, str], cwd: str | None
    ) -> tuple[int | None, bytes, bytes]:
        """The status, or None after the time-out; the output; and the errors."""
        program = shutil.which(arguments[0], path=self._environ.get("PATH"))
        if program is None:
            return _NOT_FOUND, b"", f"{arguments[0]}: command not found".encode()
        # With pipes, a daemon that a wrapper starts would keep us waiting.
        with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
            source.write(stdin)
            source.seek(0)
            process = subprocess.Popen(
                [os.path.abspath(program), *arguments[1:]],
                stdin=source,
                stdout=out,
                stderr=errors,
                env={**self._environ, **variables},
                cwd=cwd if cwd and os.path.isdir(cwd) else None,
                start_new_session=True,
            )
            status = _wait(process, timeout)
            out.seek(0)
            errors.seek(0)
            return status, out.read(), errors.read()

    def _after_login(self) -> dict[str, str]:
        # On standard input, since csh takes no other option beside -l.
        script = b"printf %s; exec /usr/bin/env -0\n" % _DUMP_MARK
        _, output, _ = self.run([self._environ.get("SHELL") or "/bin/sh", "-l"], _LOGIN_TIMEOUT, script, {}, None)
        entries = os.fsdecode(output.partition(_DUMP_MARK)[2]).split("\0")
        return dict(entry.split("=", 1) for entry in entries if "=" in entry[1:])


def _wait(process: subprocess.Popen[bytes], timeout: float) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return process.wait(timeout)
    with suppress(OSError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(1)
    return None
