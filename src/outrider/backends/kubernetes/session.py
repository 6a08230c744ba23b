"""One run on one cluster: two watches feed the escorts, and what those ask for is done in the background."""

import asyncio
import functools
import logging
import resource
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any

import yaml

from outrider._kube.client import Client
from outrider._kube.errors import refusals_as_bad_input
from outrider.backends.common.messages import Message
from outrider.backends.kubernetes import causes, labels
from outrider.backends.kubernetes.avoidance import nodes_to_bar
from outrider.backends.kubernetes.errands import Errands, together
from outrider.backends.kubernetes.escort import Escort
from outrider.backends.kubernetes.logs import Follower, Logbook
from outrider.backends.kubernetes.manifests import Blueprint
from outrider.backends.kubernetes.members import Member
from outrider.backends.kubernetes.mirror import Mirror
from outrider.backends.kubernetes.objects import BatchJob, Event, Object, Pod
from outrider.model.backend import Attempt, RunContext, Session
from outrider.model.errors import InfraError
from outrider.model.facts import Accepted, Deferred, Fact
from outrider.model.plan import Cluster
from outrider.model.records import StopReason

log = logging.getLogger("outrider.kubernetes")

ROLE_ADVICE = "`outrider doctor` lists the permissions that are missing"

_TICK = 0.5
_GATHER = 0.05  # lets changes that come in a burst be handled as one
_ERRAND_PAUSE = 2.0
_EVENTS_INTERVAL = 5.0
_SUBMITS_AT_ONCE = 8
_SWEEP_WAIT = 10.0


class _Charge:
    """All that the session holds for one attempt."""

    def __init__(self, escort: Escort, errands: Errands) -> None:
        self.escort, self.errands = escort, errands
        self.book = Logbook(escort.attempt.folder)
        self.followers: dict[str, Follower] = {}
        self.busy = asyncio.Lock()
        self.rest_until = 0.0


class KubernetesSession(Session):
    def __init__(self, run: RunContext, cluster: Cluster, environ: Mapping[str, str], connect: Callable[[], Client]):
        self._run, self._cluster, self._environ, self._connect = run, cluster, environ, connect
        self._selector = f"{labels.RUN}={run.id}"
        self._charges: dict[str, _Charge] = {}
        self._mirrors: list[Mirror[Any]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._crash: BaseException | None = None
        self._stirred = asyncio.Event()
        # Each open log costs a descriptor.
        self._seats = asyncio.Semaphore(min(max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 64), 4096))

    @functools.cached_property
    def _client(self) -> Client:
        return self._connect()

    def describe(self, attempts: Sequence[Attempt]) -> str:
        blueprints = map(self._blueprint, attempts)
        manifests = (part for plan in blueprints for part in (plan.job(), *plan.belongings(None).values()))
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        return str(yaml.dump_all(manifests, Dumper=dumper, sort_keys=False, explicit_start=True, width=120))

    async def open(self, adopted: Sequence[Attempt]) -> None:
        if self._mirrors:
            return
        for attempt in adopted:
            self._take_on(attempt)
        mirrors: list[Mirror[Any]] = [
            Mirror(self._client, "jobs", BatchJob, self._selector, self._on_jobs, self._on_job),
            Mirror(self._client, "pods", Pod, self._selector, self._on_pods, self._on_pod),
        ]
        with refusals_as_bad_input(ROLE_ADVICE):
            await together(mirror.refresh() for mirror in mirrors)
        self._mirrors = mirrors
        for work in (*(mirror.run() for mirror in mirrors), self._read_events()):
            self._spawn(work)

    async def submit(self, attempts: Sequence[Attempt]) -> list[Fact]:
        retries = [attempt for attempt in attempts if attempt.avoid]
        specs = {one.name: (one, self._blueprint(one).job()["spec"]["template"]["spec"]) for one in retries}
        barred = await nodes_to_bar(self._client, specs)
        facts: list[Fact] = []
        for start in range(0, len(attempts), _SUBMITS_AT_ONCE):
            batch = attempts[start : start + _SUBMITS_AT_ONCE]
            answers = await together(self._create(attempt, barred.get(attempt.name, ())) for attempt in batch)
            facts += filter(None, answers)
            if all(answer is None or (isinstance(answer, Deferred) and answer.outage) for answer in answers):
                untried = attempts[start + _SUBMITS_AT_ONCE :]
                return facts + [
                    Deferred(one.name, "Kubernetes is failing to take Jobs", outage=True) for one in untried
                ]
        return facts

    async def poll(self) -> list[Fact]:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stirred.wait(), _TICK)
        await asyncio.sleep(_GATHER)
        self._stirred.clear()
        if self._crash:
            raise self._crash
        if failure := next((mirror.failure for mirror in self._mirrors if mirror.failure), None):
            for charge in self._charges.values():
                charge.book.flush()
            raise InfraError(str(failure))
        now = time.monotonic()
        return [fact for charge in list(self._charges.values()) for fact in self._attend(charge, now)]

    async def cancel(self, attempts: Sequence[Attempt], reason: StopReason) -> None:
        charges = self._charges_of(attempts)
        for charge in charges:
            charge.escort.cancel(reason, time.monotonic())
        await together(self._catch_up(charge) for charge in charges)

    async def renew(self) -> None:
        if (lease := self._run.lease) is not None:
            await together(charge.errands.renew(lease) for charge in list(self._charges.values()))

    async def forget(self, attempts: Sequence[Attempt]) -> None:
        async def drop(attempt: Attempt) -> None:
            charge = self._charges.get(attempt.name) or self._charge_for(attempt)
            await charge.errands.delete()
            charge.book.discard_bookmarks()
            self._charges.pop(attempt.name, None)

        await together(map(drop, attempts))

    async def close(self, *, idle: bool) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for charge in self._charges.values():
            charge.book.flush()
        if "_client" not in vars(self):
            return
        try:
            if idle and self._mirrors:
                await self._sweep()
        finally:
            await self._client.close()

    async def _sweep(self) -> None:
        """All else belongs to a Job, and goes with it."""
        give_up = time.monotonic() + _SWEEP_WAIT
        for kind in ("jobs", "pods"):
            while (left := await self._list(kind)) and time.monotonic() < give_up:
                await together(self._client.delete(f"{kind}/{one.name}") for one in left if not one.deleting)
                await asyncio.sleep(0.2)

    async def _list(self, kind: str) -> list[Object]:
        return (await self._client.listing(kind, Object, labelSelector=self._selector))[0]

    def _blueprint(self, attempt: Attempt) -> Blueprint:
        return Blueprint(attempt, self._run, self._cluster, self._environ)

    def _charge_for(self, attempt: Attempt) -> _Charge:
        escort = Escort(attempt, self._run.lease)
        return _Charge(escort, Errands(self._client, self._run, escort, self._blueprint(attempt)))

    def _take_on(self, attempt: Attempt) -> _Charge:
        self._charges[attempt.name] = charge = self._charge_for(attempt)
        return charge

    def _charges_of(self, attempts: Sequence[Attempt]) -> list[_Charge]:
        return [self._charges[attempt.name] for attempt in attempts if attempt.name in self._charges]

    async def _create(self, attempt: Attempt, barred: Sequence[str]) -> Fact | None:
        charge = self._take_on(attempt)
        async with charge.busy:
            await charge.errands.create(barred)
        if charge.escort.accepted:
            with suppress(InfraError):  # `poll` tries again
                await self._catch_up(charge)
            return Accepted(attempt.name, attempt.name)
        if charge.errands.refusal:
            del self._charges[attempt.name]
        return charge.errands.refusal

    def _attend(self, charge: _Charge, now: float) -> list[Fact]:
        escort = charge.escort
        if charge.errands.refusal and not escort.accepted:
            del self._charges[escort.attempt.name]
            return [charge.errands.refusal]
        for uid, member in escort.members.items():
            if member.ran and uid not in charge.followers:
                self._follow(charge, member)
            if member.done and uid in charge.followers:
                charge.followers[uid].end()
        facts = escort.news(now)
        charge.book.flush(0 if escort.gone and facts else 1)
        if not escort.gone and not charge.busy.locked() and now >= charge.rest_until and charge.errands.due(now):
            charge.rest_until = now + _ERRAND_PAUSE
            self._spawn(self._run_errands(charge))
        return facts

    async def _catch_up(self, charge: _Charge) -> None:
        async with charge.busy:
            await charge.errands.catch_up()
        self._stirred.set()

    async def _run_errands(self, charge: _Charge) -> None:
        try:
            await self._catch_up(charge)
            charge.rest_until = time.monotonic()
        except InfraError as error:
            log.info("for %s: %s", charge.escort.attempt.name, error)
            charge.rest_until = time.monotonic() + _ERRAND_PAUSE

    def _follow(self, charge: _Charge, member: Member) -> None:
        def hear(message: Message) -> None:
            charge.escort.hear(message)
            self._stirred.set()

        async def bring_home(follower: Follower) -> None:
            await follower.run(self._seats)
            member.log_home = True
            self._stirred.set()

        charge.followers[member.pod.metadata.uid] = follower = Follower(self._client, member.pod, charge.book, hear)
        self._spawn(bring_home(follower))

    async def _read_events(self) -> None:
        """One listing serves all the attempts that have been waiting, since the last look, for no visible reason."""
        puzzling: set[Escort] = set()
        while True:
            await asyncio.sleep(self._cluster.poll_interval or _EVENTS_INTERVAL)
            before, puzzling = puzzling, {charge.escort for charge in self._charges.values() if charge.escort.puzzling}
            if before & puzzling:
                with suppress(InfraError):
                    selector = "type=Warning,reason!=FailedScheduling"
                    complaints = causes.complaints(
                        (await self._client.listing("events", Event, fieldSelector=selector))[0]
                    )
                    for escort in puzzling:
                        escort.see_complaints(complaints)

    def _on_jobs(self, jobs: list[BatchJob]) -> None:
        for job in jobs:
            self._on_job(job, False)
        for name in self._charges.keys() - {job.name for job in jobs}:
            self._charges[name].escort.in_doubt = True

    def _on_pods(self, pods: list[Pod]) -> None:
        for pod in pods:
            self._on_pod(pod, False)
        present = {pod.metadata.uid for pod in pods}
        for charge in self._charges.values():
            charge.escort.in_doubt |= any(member.pod.metadata.uid not in present for member in charge.escort.live)

    def _on_job(self, job: BatchJob, left: bool) -> None:
        if charge := self._charges.get(job.name):
            charge.escort.see_job(job)
            if left and job.deleting:
                charge.escort.lose_job()
            charge.escort.in_doubt |= left and not job.deleting
            self._stirred.set()

    def _on_pod(self, pod: Pod, left: bool) -> None:
        if charge := self._charges.get(pod.job_name):
            charge.escort.see_pod(pod, time.monotonic())
            if left and pod.deleting:
                charge.escort.lose_pod(pod.metadata.uid)
            charge.escort.in_doubt |= left and not pod.deleting
            self._stirred.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            self._crash = self._crash or task.exception()
