"""What an agent needs of `contextlib`, `signal` and `threading`, whose imports cost as much as starting Python."""

from __future__ import annotations

__all__ = ["Lock", "RLock", "signal", "start_new_thread", "suppress"]

from _thread import start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from contextlib import suppress
    from threading import Lock, RLock
else:
    import _signal as signal
    from _thread import RLock
    from _thread import allocate_lock as Lock  # noqa: N812

    class suppress:  # noqa: N801
        def __init__(self, *kinds: type[BaseException]) -> None:
            self._kinds = kinds

        def __enter__(self) -> None:
            pass

        def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
            return isinstance(error, self._kinds)
