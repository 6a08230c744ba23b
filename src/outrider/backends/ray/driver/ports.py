"""What the driver needs from a cluster. `cluster` has it from Ray."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from outrider.backends.ray.driver.placement import Node, Selector


class MemberLostError(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind  # an `EndingKind`


class RemoteMember(Protocol):
    def exchange(self, turn: int, orders: bytes) -> bytes | int:
        """`Member.exchange`. Blocks, and may raise `MemberLostError`."""


class Group(Protocol):
    def wait(self, timeout: float) -> list[str] | None:
        """The id of each rank's node, once all are reserved."""

    def start_member(self, rank: int, node: Node) -> RemoteMember: ...

    def release(self) -> None:
        """Give the nodes back, which kills the members."""


class Cluster(Protocol):
    def nodes(self) -> list[Node]: ...

    def reserve(self, name: str, bundle: Mapping[str, float], selectors: Sequence[Selector]) -> Group:
        """Raises ValueError for a request that can never be met as it is written."""

    def draining_nodes(self) -> Mapping[str, int]: ...

    def read_package(self, uri: str) -> bytes | None: ...
