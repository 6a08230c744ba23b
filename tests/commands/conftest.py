import os
import signal
from contextlib import suppress

import pytest

from tests.support import outrider, start_outrider, wait_until, write_scenario


class Project:
    """A folder with a scenario, whose jobs note each start in `starts` and may wait for the file `go`."""

    HELD = "command = 'echo \"$OUTRIDER_JOB $$\" >> starts; echo held; until [ -e go ]; do sleep 0.05; done'"

    def __init__(self, folder):
        self.folder, self.out, self.scenario = folder, folder / "run", folder / "scenario.toml"
        self.processes = []

    def write(self, text):
        write_scenario(self.folder, text.replace("HELD", self.HELD))

    def run(self, *args, status):
        return outrider("run", self.scenario, "--out", self.out, *args, status=status)

    def start(self, *args):
        self.processes.append(start_outrider(*(args or ("run", self.scenario, "--out", self.out))))
        return self.processes[-1]

    def starts(self, at_least=0):
        """Each as (job, pid)."""
        path = self.folder / "starts"
        path.touch()
        wait_until(lambda: path.read_text().count("\n") >= at_least, what=f"{at_least} starts")
        return [tuple(line.split()) for line in path.read_text().splitlines()]

    def release(self):
        (self.folder / "go").touch()

    def kill(self, runner):
        os.killpg(runner.pid, signal.SIGKILL)
        runner.wait()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(tmp_path)
    yield project
    project.release()
    for process in project.processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.communicate()
