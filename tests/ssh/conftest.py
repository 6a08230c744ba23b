import json
import os
import signal
import textwrap
from contextlib import suppress

import pytest

from tests.ssh.login_node import HOST, LoginNode
from tests.support import outrider, results, start_outrider, wait_until


@pytest.fixture
def node(tmp_path, monkeypatch):
    with LoginNode(tmp_path, stand_in=True) as login_node:
        monkeypatch.setenv("PATH", login_node.environ["PATH"])
        yield login_node


@pytest.fixture
def project(node, tmp_path, monkeypatch):
    project = Project(node, tmp_path / "a 'project' \"$x\"")
    monkeypatch.chdir(project.folder)
    yield project
    for runner in project.runners:
        with suppress(ProcessLookupError):
            os.killpg(runner.pid, signal.SIGKILL)
        runner.communicate()
    if project.runners:  # which also dismisses a guard
        outrider("cancel", project.out, timeout=60)


class Project:
    """A scenario's folder on the runner's side, with the cluster `far` in its outrider.toml."""

    # It notes its start in the remote home folder, and waits for `release`.
    HELD = """command = 'echo before; echo "$OUTRIDER_JOB" >> ~/starts; \
until [ -e ~/go ]; do sleep 0.1; done; echo after'"""

    def __init__(self, node, folder):
        self.node, self.folder = node, folder
        self.out = folder / "the run"
        self.runners = []
        folder.mkdir()
        self.configure()

    def configure(self, **keys):
        keys = {"backend": "slurm", "ssh": HOST, "poll_interval": "0.5s", **keys}
        lines = (f"{key.replace('__', '.')} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items())
        (self.folder / "outrider.toml").write_text("\n".join(["[clusters.far]", *lines]))

    def write(self, text):
        (self.folder / "scenario.toml").write_text(f'cluster = "far"\n{textwrap.dedent(text)}')

    def run(self, *options, status=0):
        return outrider("run", "scenario.toml", "--out", self.out, *options, status=status, timeout=120)

    def start(self):
        self.runners.append(start_outrider("run", "scenario.toml", "--out", self.out))
        return self.runners[-1]

    def starts(self):
        path = self.node.seen(self.node.home / "starts")
        return path.read_text().splitlines() if path.exists() else []

    def await_starts(self, count):
        wait_until(lambda: len(self.starts()) >= count, what=f"{count} jobs to start")

    def release(self):
        self.node.seen(self.node.home / "go").touch()

    def live(self):
        return [line for line in self.node.shell(f"{self.node.folder}/real/squeue").splitlines() if "RUNNING" in line]

    def attempts(self):
        return {name: len(job["attempts"]) for name, job in results(self.out).items()}
