"""What stands in for `json` and `subprocess` in the agent must behave as they do."""

import json
import os
import signal
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.node import quickjson
from outrider.node.spawning import by_fork, by_subprocess
from tests.support import wait_until

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


def outcome(function, argument):
    try:
        return repr(function(argument))
    except (ValueError, TypeError) as error:
        return type(error)


@given(VALUES | st.sets(st.integers()))
def test_values_are_written_as_json_writes_them(value):
    assert outcome(quickjson.dumps, value) == outcome(lambda value: json.dumps(value).encode(), value)


@given(st.tuples(st.binary(max_size=2), VALUES.map(json.dumps).map(str.encode), st.binary(max_size=2)).map(b"".join))
def test_any_bytes_are_read_as_json_reads_them(data):
    for part in (data, data[: len(data) // 2]):
        assert outcome(quickjson.loads, part) == outcome(json.loads, part)


def test_a_python_without_the_c_code_still_reads_and_writes(monkeypatch):
    monkeypatch.setitem(sys.modules, "_json", None)

    assert quickjson.loads(quickjson.dumps({"a": [1.5, None]})) == {"a": [1.5, None]}


@pytest.fixture(params=[by_subprocess, by_fork])
def spawn(request, tmp_path):
    def start(*arguments, cwd=tmp_path, close_fds=True, **variables):
        with open(tmp_path / "log", "wb") as log:
            return request.param(arguments, {"PATH": "/usr/bin:/bin", **variables}, str(cwd), log.fileno(), close_fds)

    return start


def test_the_command_gets_its_surroundings(spawn, tmp_path):
    child = spawn("sh", "-c", 'cat; pwd -P; echo "$A" >&2; cut -d" " -f6 /proc/$$/stat; exit 3', A="é $x")

    assert (child.wait(), child.poll()) == (3, 3)
    assert (tmp_path / "log").read_text().splitlines() == [str(tmp_path.resolve()), "é $x", str(child.pid)]


def test_a_signal_that_python_ignores_still_ends_the_command(spawn):
    child = spawn("sleep", "600")
    assert child.poll() is None

    os.kill(child.pid, signal.SIGPIPE)

    assert wait_until(child.poll) == -signal.SIGPIPE


@pytest.mark.parametrize("close_fds", [True, False])
def test_a_launchers_descriptor_is_kept_only_on_request(spawn, tmp_path, close_fds):
    with open(tmp_path / "socket", "wb") as file:
        os.set_inheritable(file.fileno(), True)
        child = spawn("test", "-e", f"/proc/self/fd/{file.fileno()}", close_fds=close_fds)

    assert child.wait() == close_fds


def test_what_cannot_start_raises_and_names_the_culprit(spawn, tmp_path):
    with pytest.raises(FileNotFoundError, match="'sh'"):
        spawn("sh", PATH=str(tmp_path))
    with pytest.raises(FileNotFoundError, match="no such folder"):
        spawn("true", cwd=tmp_path / "no such folder")
    with pytest.raises(PermissionError):
        spawn("./log")
    with pytest.raises(ValueError, match="null"):
        spawn("true", "\0")
