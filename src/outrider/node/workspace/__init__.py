"""A checkout with its build, prepared by one of many nodes and published in one step.

`sources` says what goes into a tree, `store` decides who builds it and whether it counts, and `preparation`
takes one node through both.
"""

from .errors import WorkspaceError
from .preparation import prepare

__all__ = ["WorkspaceError", "prepare"]
