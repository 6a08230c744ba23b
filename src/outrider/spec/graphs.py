"""Ordering a graph, given as what must come before each node. Linear, with no recursion, and faster than graphlib."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def depths(before: Mapping[Node, Collection[Node]]) -> dict[Node, int]:
    """The length of the longest path to each node. A node that is on a cycle, or behind one, is left out."""
    followers: dict[Node, list[Node]] = defaultdict(list)
    for node, earlier in before.items():
        for other in earlier:
            followers[other].append(node)
    missing = {node: len(earlier) for node, earlier in before.items()}
    depth = {node: 0 for node in (*before, *followers) if not missing.get(node)}
    queue = list(depth)
    for node in queue:  # breadth first, so the last of a node's predecessors to arrive is the deepest
        for follower in followers.get(node, ()):
            missing[follower] -= 1
            if not missing[follower]:
                depth[follower] = depth[node] + 1
                queue.append(follower)
    return depth


def cycle(before: Mapping[Node, Collection[Node]], ordered: Collection[Node]) -> list[Node]:
    """A cycle among the nodes that `depths` left out, each followed by what it waits for, and the first again."""
    path: dict[Node, int] = {}
    node = next((node for node in before if node not in ordered), None)
    while node is not None and node not in path:
        path[node] = len(path)
        node = next(other for other in before[node] if other not in ordered)
    return [] if node is None else [*list(path)[path[node] :], node]
