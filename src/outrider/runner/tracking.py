"""Watching and stopping jobs that others submitted, from code that blocks."""

import asyncio
import logging
import threading
import time
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Self, TypeVar

from outrider.backends import load_backend
from outrider.model.backend import Sighting
from outrider.model.errors import InfraError
from outrider.model.plan import Cluster

log = logging.getLogger("outrider.pools")

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_STOP_AGAIN_AFTER = 30.0


class Scheduler:
    """A back end on a loop of its own, so that it serves any thread, even one whose own loop is running."""

    def __init__(self, cluster: Cluster, environ: Mapping[str, str]) -> None:
        self.cluster = cluster
        self._backend = load_backend(cluster, environ)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="outrider-scheduler", daemon=True)
        self._thread.start()

    def find(self, run_id: str) -> list[Sighting]:
        return self._call(self._backend.find(run_id))

    def inspect(self, ids: Sequence[str]) -> dict[str, Sighting]:
        return self._call(self._backend.inspect(ids))

    def stop(self, ids: Sequence[str]) -> None:
        self._call(self._backend.stop(ids))

    def close(self) -> None:
        if self._loop.is_closed():
            return
        try:
            self._call(self._shut_down())
        except InfraError as error:
            log.debug("closing %s: %s", self.cluster.name, error)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _shut_down(self) -> None:
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await self._backend.close()

    def _call(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


class Pace:
    """The pauses between looks: the cluster's `poll_interval`, or else short ones that grow."""

    def __init__(self, cluster: Cluster) -> None:
        self._fixed = cluster.poll_interval
        self._pause = _FIRST_PAUSE

    def next(self) -> float:
        self._pause = min(self._pause * 1.3, _LONGEST_PAUSE)
        return self._fixed or self._pause


class Quarry:
    """One job that we did not submit, known by an id or a name that may not exist yet."""

    def __init__(self, scheduler: Scheduler, key: str, name: str | None = None) -> None:
        self.scheduler = scheduler
        self.key = key
        self.name = name
        self.last: Sighting | None = None

    def look(self) -> Sighting | None:
        """None where the scheduler does not know the job."""
        sighting = same_job(self.scheduler.inspect([self.key]).get(self.key), self.name)
        if sighting:
            self.last, self.name = sighting, sighting.name or None
        return sighting

    def stop(self, *, settle: float, timeout: float) -> None:
        """Stop it if it lives, and return once it is gone. Raises `InfraError` after `timeout`.

        A job never yet seen may be on its way, so it counts as absent only after `settle`.
        """
        began, pace = time.monotonic(), Pace(self.scheduler.cluster)
        next_stop, failure = began, None
        while not (self.last and self.last.phase == "gone"):
            now = time.monotonic()
            try:
                sighting, problem = self.look(), None
            except InfraError as error:
                sighting, problem = None, error
            if sighting is None and problem is None:
                if self.last or now - began >= settle:
                    return
            elif sighting and sighting.phase == "gone":
                return
            elif now >= next_stop:
                try:
                    self.scheduler.stop([self.last.id if self.last else self.key])
                    next_stop = now + _STOP_AGAIN_AFTER if sighting else now
                except InfraError as error:
                    problem = error
                    if str(error) != str(failure):
                        log.warning("cannot stop job %s yet: %s", self.key, error)
            failure = problem
            if (sighting or problem) and now - began >= timeout:
                raise InfraError(
                    f"job {self.key} is not gone {timeout:g} s after its stop: {failure or 'it still ends'}"
                )
            time.sleep(pace.next())


def same_job(sighting: Sighting | None, name: str | None) -> Sighting | None:
    """Slurm can give an id out twice."""
    return None if sighting and sighting.name and name and sighting.name != name else sighting
