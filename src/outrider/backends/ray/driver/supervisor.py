"""One attempt, from the wait for its nodes to the last line of its log."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from outrider.backends.ray.driver import placement
from outrider.backends.ray.driver.crew import Crew
from outrider.backends.ray.driver.lookout import Drains, Orders
from outrider.backends.ray.driver.placement import Node
from outrider.backends.ray.driver.ports import Cluster, Group
from outrider.backends.ray.driver.wire import Log, Request
from outrider.node.watch import KILL_WAIT, SAVE_WAIT

STOP_WAIT = SAVE_WAIT + KILL_WAIT + 20  # for the agents to end, once they are told to

_TICK = 0.1
_LOOK = 0.5  # between looks at drains and orders
_SURVEY = 3.0  # between listings of the nodes, until the agents have started

Ending = dict[str, Any]


class _EndedError(Exception):
    """The attempt is over before any agent has started."""

    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class Supervisor:
    def __init__(self, request: Request, cluster: Cluster, log: Log) -> None:
        self._request, self._cluster, self._log = request, cluster, log
        self._warnings: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._drains = Drains(cluster.draining_nodes, self._warnings.put)
        self._orders = Orders(request, cluster.read_package, self._warnings.put)
        self._over = threading.Event()
        self._terminated = False
        self._stop: str | None = None
        self._group: Group | None = None
        self._groups_made = itertools.count(1)
        self._known_nodes: list[Node] = []

    def note_sigterm(self) -> None:
        self._terminated = True

    def run(self) -> int:
        """The status to exit with, which is what Ray's dashboard shows."""
        try:
            for look in (self._orders.look, self._drains.look):
                look()  # Ray starts a job that was stopped while it was pending
                threading.Thread(target=self._keep, args=(look,), daemon=True).start()
            nodes = self._wait_for_nodes()
            ending = self._see_through(self._gather(nodes), nodes)
        except _EndedError as end:
            ending = end.ending
        finally:
            self._over.set()
            self._log.release_tail()
            self._release()
        self._log.say("ending", ending=ending)
        return int(ending.get("exit_code", 1))

    def _keep(self, look: Callable[[], None]) -> None:
        while not self._over.wait(_LOOK):
            look()

    def _wait_for_nodes(self) -> list[Node]:
        needs = self._request.needs
        selectors: list[placement.Selector] | None = None
        reason = ""
        while True:
            self._check_go_on()
            wanted = self._selectors() if self._survey() else selectors
            if wanted != selectors:  # a group cannot be changed
                self._reserve(wanted)
                selectors = wanted
            nodes = self._wait_a_while()
            if nodes:
                self._log.say("placed", nodes=[node.name for node in nodes])
                return nodes
            told, reason = reason, needs.why_waiting(self._known_nodes, self._drains.deadlines)
            if reason != told:
                self._log.say("queued", reason=reason)

    def _reserve(self, selectors: list[placement.Selector] | None) -> None:
        self._release()
        if selectors:
            name = f"{self._request.name}-{next(self._groups_made)}"
            try:
                self._group = self._cluster.reserve(name, self._request.needs.bundle, selectors)
            except ValueError as error:
                raise _EndedError({"kind": "bad-request", "detail": str(error)}) from None

    def _selectors(self) -> list[placement.Selector] | None:
        nodes, draining = self._known_nodes, self._drains.deadlines
        doomed = placement.doomed(nodes, draining, self._request.launch.get("failure_domains", ()))
        return self._request.needs.selectors(nodes, [*self._orders.avoid, *doomed], draining)

    def _wait_a_while(self) -> list[Node] | None:
        until = time.monotonic() + _SURVEY
        while time.monotonic() < until:
            self._check_go_on()
            ids = self._group.wait(_LOOK) if self._group else None
            if ids and self._survey():
                allowed = {node.id: node for node in self._known_nodes if self._request.needs.allows(node)}
                # An excluded host that has just rejoined has a new id, which the next selectors will name.
                return [allowed[each] for each in ids] if all(each in allowed for each in ids) else None
            time.sleep(_TICK)
        return None

    def _gather(self, nodes: list[Node]) -> Crew:
        """No agent starts until every member answers, which may take as long as installing a runtime environment."""
        assert self._group
        members = [self._group.start_member(rank, node) for rank, node in enumerate(nodes)]
        crew = Crew(self._request.name, members, self._log)
        next_survey = time.monotonic() + _SURVEY
        while crew.absent:
            crew.listen(_TICK)
            self._check_go_on()
            if crew.losses:
                raise _EndedError(self._ending_of_loss(crew, nodes))
            if not crew.absent or time.monotonic() > next_survey:
                self._check_still_ours(nodes)
                next_survey = time.monotonic() + _SURVEY
        self._orders.look()
        self._check_go_on()
        self._start(crew, nodes)
        return crew

    def _check_still_ours(self, nodes: list[Node]) -> None:
        """Ray would keep a member waiting for ever for a node that drains, or move it off one that has died."""
        if notice := self._drains.notice_for(nodes):
            raise _EndedError({"kind": "preempted", "detail": "drained before the start", "nodes": notice["nodes"]})
        self._survey()
        living = {node.id for node in self._known_nodes if node.alive}
        if dead := [node.name for node in nodes if node.id not in living]:
            raise _EndedError({"kind": "node-failure", "detail": "died before the start", "nodes": dead})

    def _start(self, crew: Crew, nodes: list[Node]) -> None:
        launch = self._request.launch
        start = {
            "launch": {**launch, "failure_domains": [*launch.get("failure_domains", ()), *placement.slices(nodes)]},
            "nodes": [node.name for node in nodes],
            "address": nodes[0].address,
            "passed_env": self._request.passed_env,
        }
        for rank in range(len(nodes)):
            crew.tell(rank, start={**start, "rank": rank})

    def _see_through(self, crew: Crew, nodes: list[Node]) -> Ending:
        told: dict[str, Any] | None = None
        give_up: float | None = None
        while crew.working and (give_up is None or time.monotonic() < give_up):
            crew.listen(_TICK)
            notice = self._drains.notice_for(nodes)
            if notice and notice != told:
                told = notice
                crew.tell_all(notice=notice)
            if self._reason_to_stop() and give_up is None:
                give_up = time.monotonic() + STOP_WAIT
                crew.tell_all(stop=self._stop)
        if self._stop:
            return self._ending_of_stop(nodes, crew)
        if crew.losses:
            return self._ending_of_loss(crew, nodes)
        codes = [record.get("code", 1) for record in sorted(crew.exits.values(), key=lambda r: not r.get("first"))]
        return {"kind": "exited", "exit_code": next(filter(None, codes), 0)}

    def _ending_of_loss(self, crew: Crew, nodes: list[Node]) -> Ending:
        rank, loss = next(iter(crew.losses.items()))
        # Ray calls it a crash when a draining node goes before its deadline.
        kind = "preempted" if nodes[rank].id in self._drains.deadlines else loss.kind
        at_fault = [nodes[rank].name for rank, other in crew.losses.items() if other.kind == loss.kind]
        ending: Ending = {"kind": kind, "detail": f"{at_fault[0]}: {loss}", "nodes": at_fault}
        return {**ending, "exit_code": 137} if kind == "exited" else ending

    def _ending_of_stop(self, nodes: list[Node], crew: Crew | None) -> Ending:
        if self._stop != "lease":
            return {"kind": "cancelled", "detail": "the Ray job was stopped"}
        for rank in range(self._request.needs.nodes):
            if crew is None or rank not in crew.exits:  # so that `resume` runs it again
                record = {"rank": rank, "node": nodes[rank].name if nodes else "", "stopped": "lease"}
                self._log.say("exit", member=f"{rank}.0", exit=record)
        return {"kind": "cancelled", "detail": "its runner was gone, and the lease ended"}

    def _check_go_on(self) -> None:
        if self._reason_to_stop():
            raise _EndedError(self._ending_of_stop([], None))

    def _reason_to_stop(self) -> str | None:
        while not self._warnings.empty():
            self._log.say("warning", text=self._warnings.get())
        if self._terminated and not self._stop:
            self._orders.look()  # the signal carries no reason
        self._stop = self._stop or self._orders.stop or ("cancelled" if self._terminated else None)
        return self._stop

    def _survey(self) -> bool:
        with suppress(Exception):
            self._known_nodes = self._cluster.nodes()
            return True
        return False

    def _release(self) -> None:
        group, self._group = self._group, None
        if group:
            with suppress(Exception):  # it also goes when the driver does
                group.release()
