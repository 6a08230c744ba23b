"""What the contract suite needs to know about a back end. Each `NAME_site.py` holds one subclass, as `SITE`."""

import os
import signal
from pathlib import Path

from tests.support import wait_until

CASES = frozenset(
    {"gang", "retry-elsewhere", "queue-timeout", "lost-reply", "resume", "guard", "lease", "notice", "workspace"}
)


class Site:
    """One is made for each test, and entered as a context manager. Jobs use only `sh` and its usual tools."""

    cases = CASES  # beyond pass, fail and cancel, which every back end has
    lease = ("2s", "4s")  # orphan_grace and lease_margin: as short as the back end can keep

    def __init__(self, folder: Path):
        self.folder = folder  # the test's own; the scenario and the run folder lie in it

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Undo faults, and remove whatever a failed test left on the cluster."""

    def cluster(self) -> str:
        """The lines of `[clusters.site]`: the back end, durable `storage` if it needs one, an `image`, and so on."""
        raise NotImplementedError

    def environ(self) -> dict[str, str]:
        """Variables to add for the `outrider` command."""
        return {}

    def shared(self) -> tuple[Path, str]:
        """An empty folder that jobs and the test can both write to: its path here, and as jobs see it."""
        (self.folder / "shared").mkdir(exist_ok=True)
        return self.folder / "shared", str(self.folder / "shared")

    def shared_job_keys(self) -> str:
        """Lines for `[defaults]` that let jobs see `shared`, such as a mount."""
        return ""

    def live(self) -> list[str]:
        """What the scheduler itself still has queued or running, asked without Outrider's help."""
        raise NotImplementedError

    def leftovers(self) -> list[str]:
        """Whatever a finished run must not leave: live jobs, and objects or records that it made."""
        return self.live()

    def unplaceable(self) -> str:
        """For "queue-timeout": a job's lines that make it wait for machines for ever. May occupy the cluster."""
        raise NotImplementedError

    def lose_a_submit_reply(self) -> dict[str, str]:
        """For "lost-reply": the next submit takes effect and reports failure. Returns more variables to add."""
        raise NotImplementedError

    def preempt(self, node: str) -> None:
        """For "notice": make the platform announce that it takes `node` from the one running job, and return."""
        raise NotImplementedError

    def restore(self) -> None:
        """For "notice": once the job has saved, make room for its next attempt."""


def kill_runner_and_guard(runner, run_folder):
    """What destroying the runner's machine does. The guard is known by the run folder on its command line."""
    guards = wait_until(lambda: [pid for pid in _pids() if _is_guard_of(pid, run_folder)], what="the guard")
    for pid in guards:
        os.kill(pid, signal.SIGKILL)
    os.killpg(runner.pid, signal.SIGKILL)
    runner.wait()


def _pids():
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _is_guard_of(pid, run_folder):
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return False
    return b"outrider.runner.guard" in words and os.fsencode(run_folder.resolve()) in words
