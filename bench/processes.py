"""Starting, timing and ending the commands under test."""

import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

Words = Sequence[str | Path]

PATIENCE = 900.0  # seconds, for any one command or condition


class BenchError(Exception):
    """The work was not done, so there is no figure for it."""


@dataclass(frozen=True)
class Command:
    words: Words
    folder: Path
    environ: Mapping[str, str]

    @property
    def output(self) -> Path:
        return self.folder / "terminal.txt"

    def seconds(self, status: int = 0) -> float:
        """Run it to its end, which must come with that status."""
        os.sync()  # or it pays for the writes of the command before
        began = time.perf_counter()
        with Process(self) as process:
            ended_with = process.wait(PATIENCE)
            took = time.perf_counter() - began
        if ended_with != status:
            how = "did not end in time" if ended_with is None else f"exited with status {ended_with}"
            raise BenchError(f"`{shlex.join(map(str, self.words))}` {how}; see {self.output}")
        return took


class Process:
    """A running command. Leaving its block ends it."""

    def __init__(self, command: Command) -> None:
        with command.output.open("ab") as output:
            self._child = subprocess.Popen(
                command.words,
                cwd=command.folder,
                env=command.environ,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._ended = os.pidfd_open(self._child.pid)  # `Popen.wait` with a time-out polls, and so adds up to 50 ms

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.alive:
            self._child.terminate()
            if self.wait(60) is None:
                self.kill()
        os.close(self._ended)

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def wait(self, timeout: float) -> int | None:
        select.select([self._ended], [], [], timeout)
        return self._child.poll()

    def kill(self) -> None:
        """With its process group, as a CI system ends a job."""
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def cpu_seconds(self) -> float:
        """Its own, and those of the children that it has waited for."""
        return sum(map(int, stat_of(self._child.pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def stat_of(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def output_of(words: Words, environ: Mapping[str, str] | None = None) -> str:
    try:
        return subprocess.run(words, env=environ, capture_output=True, text=True, check=True, timeout=PATIENCE).stdout
    except subprocess.CalledProcessError as error:
        raise BenchError(f"`{shlex.join(map(str, words))}` failed: {(error.stderr or error.stdout)[-2000:]}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchError(str(error)) from None


def from_debian(program: str) -> str:
    """The path of a program whose package has the same name."""
    if path := shutil.which(program):
        return path
    raise BenchError(f"GNU {program} is not installed; run `apt-get install {program}`")


def wait_until(condition: Callable[[], object], what: str, every: float = 0.1) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"gave up waiting for {what}")
        time.sleep(every)


def note(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)
