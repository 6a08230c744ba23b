"""The folder store where it is hardest: between nodes whose locks do not meet, and between users."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from tests.pools import crowd
from tests.pools.helpers import ledger, python, running
from tests.support import ROOT

pytestmark = pytest.mark.system

# Each node has a mount and a pid namespace of its own, so it sees neither the other's locks nor its processes.
TWO_NODES = """
set -e
python=$0 && cd "$1" && mkdir disk a b && touch disk/lock
bindfs disk a && bindfs disk b
flock -n a/lock flock -n b/lock echo both nodes got the lock
for node in a b; do
    unshare --pid --fork --mount-proc "$python" -m tests.pools.crowd $node "$PWD/$node/pools" "$PWD/log" &
    nodes="$nodes $!"
done
for node in $nodes; do wait $node; done
"""


def test_32_processes_on_two_lock_blind_mounts_never_exceed_the_pool(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    isolate = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with running([*isolate, "sh", "-c", TWO_NODES, sys.executable, tmp_path]) as nodes:
        output = nodes.communicate(timeout=240)[0]
    assert (nodes.returncode, output.splitlines()[0]) == (0, "both nodes got the lock"), output

    inside, peak, ends = {}, 0, {}
    for event, name, units in map(str.split, (tmp_path / "log").read_text().splitlines()):
        if name not in ends:
            inside[name] = int(units)
            peak = max(peak, sum(inside.values()))
            if event in ("killed", "done"):
                ends[name] = event
    assert peak == crowd.SIZE
    assert len(ends) == 32
    assert list(ends.values()).count("killed") >= 4
    assert not ledger(store=tmp_path / "disk" / "pools").tickets


AS_USER = """
    import os, sys
    from outrider.api.slots import slot
    with slot("warm-up", size=1):  # imports everything while it may still read this Python
        pass
    os.environ.update(XDG_CONFIG_HOME="/nonexistent", OUTRIDER_STATE_DIR="/nonexistent")
    os.chdir("/")
    os.umask(0o077)
    os.setgroups([4000])
    os.setgid(int(sys.argv[1]))
    os.setuid(int(sys.argv[1]))
    with slot("p", size=1, store=sys.argv[2], label=sys.argv[1]):
        print("holding", flush=True)
        input()
"""


@pytest.mark.parametrize("mode", [0o1777, 0o770], ids=oct)
def test_users_with_strict_umasks_share_a_store_and_reclaim_from_each_other(mode):
    with tempfile.TemporaryDirectory() as shared:
        os.chown(shared, 0, 4000)
        Path(shared).chmod(mode)
        with python(AS_USER, 4001, f"{shared}/pools") as first:
            assert first.stdout.readline() == "holding\n"
            with python(AS_USER, 4002, f"{shared}/pools") as second:
                assert "held by 4001" in second.stdout.readline()
                first.kill()
                assert second.stdout.readline() == "holding\n"
                second.communicate("\n")
        assert not ledger(store=f"{shared}/pools").tickets
