"""Filesystems whose locks fail, or hold on one node only."""

import fcntl
import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support import wait_until
from tests.workspace.helpers import start_node, tree_of, trees_beside, until_exists

pytestmark = pytest.mark.system

# A node of its own: other nodes cannot tell from its pid whether it lives.
OWN_PIDS = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


@contextmanager
def mounted(volume, point):
    point.mkdir()
    with subprocess.Popen(["bindfs", "-f", volume, point]) as server:
        try:
            wait_until(point.is_mount, what="bindfs")
            yield point
        finally:
            subprocess.run(["umount", "--lazy", point], check=False)
            server.terminate()


@pytest.fixture
def mounts(path, tmp_path):
    path.parent.mkdir()
    with mounted(path.parent, tmp_path / "left") as left, mounted(path.parent, tmp_path / "right") as right:
        with open(left / "lock", "w") as one, open(right / "lock", "w") as other:
            for file in (one, other):  # both get it: the mounts are blind to each other's locks
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield left, right


def race(path, nodes):
    """Read the workspace for as long as they run."""
    while any(node.poll() is None for node in nodes):
        assert not os.path.lexists(path) or (path / "whole").exists()
        time.sleep(0.005)
    assert [*{tree_of(node).name for node in nodes}] == [tree.name for tree in trees_beside(path)]
    assert (path / "whole").exists()


def test_sixteen_racers_on_two_lock_blind_mounts_build_once(path, mounts, repository, tmp_path):
    spec = {"git": repository, "build": f"echo >> {tmp_path}/builds; sleep 1; touch whole"}
    race(path, [start_node(mounts[index % 2] / "code", **spec, wrapper=OWN_PIDS) for index in range(16)])
    assert (tmp_path / "builds").read_text() == "\n"


def test_sixteen_racers_whose_locks_fail_build_once(path, source, tmp_path):
    failing = ["strace", "-f", "-qq", "-o", os.devnull, "-e", "trace=flock", "-e", "inject=flock:error=ENOLCK"]
    assert subprocess.run([*failing, "flock", tmp_path / "lock", "true"], capture_output=True).returncode == 71
    spec = {"copy": source, "build": f"echo >> {tmp_path}/builds; sleep 1; touch whole"}
    race(path, [start_node(path, **spec, wrapper=failing) for _ in range(16)])
    assert (tmp_path / "builds").read_text() == "\n"


def test_a_builder_that_dies_on_the_other_mount_is_replaced(path, mounts, source, tmp_path):
    build = f"if mkdir {tmp_path}/first; then {until_exists(tmp_path / 'never')}; fi; touch whole"
    builder = start_node(mounts[0] / "code", copy=source, build=build, wrapper=OWN_PIDS)
    wait_until((tmp_path / "first").exists)
    builder.kill()
    builder.communicate()
    tree = tree_of(start_node(mounts[1] / "code", copy=source, build=build, environ={"SILENCE_LIMIT": "1"}))
    assert (tree / "whole").exists()
    assert path.resolve().name == tree.name
