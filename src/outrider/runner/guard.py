"""What runs after a runner's death: wait `orphan_grace` for a resume, then stop the run's jobs."""

import asyncio
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from outrider.backends import load_backend
from outrider.journal import OwnedError, journal_size, read_state
from outrider.model.errors import InfraError, OutriderError
from outrider.model.plan import Cluster
from outrider.model.records import Halting
from outrider.runner.loop import Runner
from outrider.runner.tenure import Tenure

_SWEEP_TRIES = 20


def guard(folder: Path, segment: int) -> None:
    """`segment` is the dead runner's. An owner before or after it has a guard of its own."""
    died = time.monotonic()
    if journal_size(folder)[0] != segment:
        return
    state = read_state(folder)  # now, since CI may wipe the folder during the wait
    run_id, clusters, grace = state.run_id, state.plan.clusters, state.plan.orphan_grace
    if grace is None or state.exit_code is not None:
        return
    del state
    while (owners := journal_size(folder)[0]) <= segment and (left := died + grace - time.monotonic()) > 0:
        time.sleep(min(left, 0.5))
    if owners > segment:
        return
    if owners == segment:
        try:
            with Tenure(folder, os.environ, as_guard=True) as tenure:
                asyncio.run(Runner(tenure, first=[Halting("orphaned")]).run())
            return
        except OwnedError:
            return
        except (OutriderError, OSError):
            pass  # a full disk, say
    for cluster in clusters.values():
        asyncio.run(_sweep(cluster, run_id))


async def _sweep(cluster: Cluster, run_id: str) -> None:
    """With no journal to write to, ask the scheduler which jobs are the run's."""
    backend = load_backend(cluster, os.environ)
    for _ in range(_SWEEP_TRIES):
        with suppress(InfraError):
            live = await backend.find(run_id)
            if not live:
                break
            await backend.stop([sighting.id for sighting in live])
        await asyncio.sleep(5)
    await backend.close()


if __name__ == "__main__":
    guard(Path(sys.argv[1]), int(sys.argv[2]))
