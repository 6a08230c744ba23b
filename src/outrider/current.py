"""The job that this process belongs to: its notice, its folders and its metrics. Harmless outside a job.

    from outrider import current

    for step in range(start, steps):
        current.metric("loss", train(step))
        if current.should_stop():
            save(current.checkpoint_dir)
            break

Inside a job, importing this module makes SIGTERM a notice. It needs only the standard library.
"""

from __future__ import annotations

import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path
    from types import FrameType
    from typing import Any, SupportsFloat

    # Looked up on each use, by `__getattr__`.
    notice: Notice | None
    checkpoint_dir: Path | None
    output_dir: Path | None
    attempt: int

__all__ = [
    "Notice",
    "attempt",
    "checkpoint_dir",
    "metric",
    "notice",
    "output_dir",
    "should_stop",
    "should_stop_together",
]

_NOTICE_VARIABLE = "OUTRIDER_NOTICE_FILE"


class Notice:
    """Why and by when the job should save and stop. Ranks are node ranks, and `deadline` is in epoch seconds."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.reason: str = fields.get("reason", "terminated")
        self.deadline: float | None = fields.get("deadline")
        self.nodes: list[str] = fields.get("nodes", [])
        self.ranks: list[int] = fields.get("ranks", [])
        self.ranks_by_node: dict[str, list[int]] = fields.get("ranks_by_node", {})

    def __repr__(self) -> str:
        return f"Notice(reason={self.reason!r}, deadline={self.deadline!r}, ranks_by_node={self.ranks_by_node!r})"


def should_stop() -> bool:
    """Whether the job has been told to save and stop. Costs one look at a local file."""
    path = os.environ.get(_NOTICE_VARIABLE)
    if not path:
        return False
    _sigterm.listen()
    return _sigterm.came or os.access(path, os.F_OK)


def should_stop_together(group: Any = None) -> bool:
    """`should_stop` for `torch.distributed`: true on all ranks in the same call, once it is true on any.

    It is a collective, so every rank of `group` must call it at the same step.
    """
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return should_stop()
    devices = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    vote = sys.modules["torch"].tensor([int(should_stop())], device="cpu" if "cpu" in devices else devices[0])
    distributed.all_reduce(vote, distributed.ReduceOp.MAX, group)
    return bool(vote.item())


def metric(name: str, value: SupportsFloat) -> None:
    """Report a value for the run's results. Call it as often as you like, from any process or thread."""
    number = float(value)
    path = os.environ.get("OUTRIDER_METRICS_FILE")
    if path:
        import json

        try:
            with open(path, "ab", buffering=0) as file:  # one appending write, so that lines never mix
                file.write(json.dumps([str(name), number]).encode() + b"\n")
        except OSError as error:  # a full disk is no reason to lose the training
            import warnings

            warnings.warn(f"outrider could not record a metric: {error}", stacklevel=2)


def _read_notice() -> Notice | None:
    if not should_stop():
        return None
    import json

    try:
        with open(os.environ[_NOTICE_VARIABLE], "rb") as file:
            return Notice(json.load(file))
    except (OSError, ValueError):  # the signal has outrun the file
        node, rank = os.environ.get("OUTRIDER_NODE", ""), int(os.environ.get("OUTRIDER_NODE_RANK", 0))
        return Notice({"nodes": [node], "ranks": [rank], "ranks_by_node": {node: [rank]}})


def __getattr__(name: str) -> Any:
    if name == "notice":
        return _read_notice()
    if name == "attempt":
        return int(os.environ.get("OUTRIDER_ATTEMPT", 1))
    if name in ("checkpoint_dir", "output_dir"):
        from pathlib import Path

        folder = os.environ.get(f"OUTRIDER_{name.upper()}")
        return Path(folder) if folder else None
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


class _Sigterm:
    """Slurm announces a preemption by SIGTERM to every process of the job, each of which has to survive it."""

    def __init__(self) -> None:
        self.came = False
        self._listening = False
        self._earlier: Any = signal.SIG_DFL

    def listen(self) -> None:
        """Only the main thread may set a handler, so other threads leave that to its next call."""
        if self._listening:
            return
        self._earlier = signal.getsignal(signal.SIGTERM)
        if self._earlier not in (None, signal.SIG_IGN):  # None: a handler set from C, which we could not call
            try:
                signal.signal(signal.SIGTERM, self._on_signal)
            except ValueError:
                return
            if not callable(self._earlier):
                signal.siginterrupt(signal.SIGTERM, False)  # native code may not expect EINTR
            os.register_at_fork(after_in_child=self._after_fork)
        self._listening = True

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.came = True
        if callable(self._earlier):
            self._earlier(number, frame)
        elif "multiprocessing" in sys.modules and sys.modules["multiprocessing"].current_process().daemon:
            _die_of_sigterm()  # a spawned pool worker, which its parent ends this way and then waits for

    def _after_fork(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, self._earlier)  # or `terminate()` would no longer end a child
        if "multiprocessing.util" in sys.modules:
            sys.modules["multiprocessing.util"].register_after_fork(self, _Sigterm._shield_worker)

    def _shield_worker(self) -> None:
        """A DataLoader worker sets a native handler that dies of any SIGTERM, which a blocked one never reaches."""
        import threading

        if hasattr(signal, "sigwaitinfo") and threading.active_count() == 1:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=self._sort_signals, name="outrider-sigterm", daemon=True).start()

    def _sort_signals(self) -> None:
        """The parent's SIGTERM means what it always does. Anyone else's is a notice."""
        from multiprocessing import parent_process

        while True:
            sender = signal.sigwaitinfo([signal.SIGTERM]).si_pid
            parent = parent_process()
            from_parent = parent is not None and sender == parent.pid
            self.came = True
            loader = sys.modules.get("torch.utils.data")
            if loader and loader.get_worker_info():
                if from_parent:
                    os._exit(0)  # as PyTorch's handler does
            elif from_parent or callable(signal.getsignal(signal.SIGTERM)):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                signal.raise_signal(signal.SIGTERM)
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


_sigterm = _Sigterm()
if os.environ.get(_NOTICE_VARIABLE):
    _sigterm.listen()
