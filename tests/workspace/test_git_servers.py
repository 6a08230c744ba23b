"""Cloning over HTTP from a loopback server that wants a password, or never answers."""

import base64
import functools
import http.server
import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from outrider.node.workspace import WorkspaceError
from tests.support import outrider
from tests.workspace.helpers import git, prepare


class Guarded(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.command_lines.extend(command_lines())
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"robot:hunter@2").decode():
            super().do_GET()
        else:
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="git"')
            self.end_headers()

    def log_message(self, *_):
        pass


def command_lines():
    """Of this process's descendants."""
    folders = [Path("/proc/self")]
    for folder in folders:
        with suppress(OSError):
            yield (folder / "cmdline").read_bytes()
            folders += [
                Path("/proc", pid) for file in folder.glob("task/*/children") for pid in file.read_text().split()
            ]


@pytest.fixture
def server(repository):
    git(repository, "update-server-info")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=repository)) as server:
        server.command_lines = []
        server.address = f"127.0.0.1:{server.server_port}/.git"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_credentials_are_used_and_left_nowhere(path, server, tmp_path, monkeypatch):
    (tmp_path / "gitconfig").write_text(f"[credential]\nhelper = store --file {tmp_path}/remembered\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    url = f"http://robot:hunter%402@{server.address}"
    done = outrider("prepare", path, "--git", url, "--build", "env | tee environment", status=0)
    assert (path / "version").read_text() == "one"
    assert any(b"clone" in line for line in server.command_lines)
    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    for text in [done.stdout.encode(), done.stderr.encode(), *server.command_lines, *stored]:
        assert b"hunter" not in text


def test_a_wrong_password_fails_the_clone_and_is_not_shown(path, server):
    with pytest.raises(WorkspaceError, match=r"the clone of .* failed: .*Authentication failed") as caught:
        prepare(path, git=f"http://{server.address}", credentials_env="LOGIN", environ={"LOGIN": "robot:mistaken"})
    assert "mistaken" not in str(caught.value)


def test_a_hung_clone_ends_in_124(path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/code.git"
        done = outrider("prepare", path, "--git", url, "--timeout", "300ms", status=124)
    assert f"the clone of {url} timed out" in done.stderr
