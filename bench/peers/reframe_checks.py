"""One ReFrame test for each shell command in ~/commands.json. The benchmark gives each run a home of its own."""

# ReFrame's class bodies are a language of their own, which a type checker cannot follow.
# mypy: ignore-errors

import json
from pathlib import Path

import reframe as rfm
import reframe.utility.sanity as sn
from reframe.core.builtins import parameter, run_after, sanity_function

COMMANDS = json.loads((Path.home() / "commands.json").read_text())


@rfm.simple_test
class Job(rfm.RunOnlyRegressionTest):
    index = parameter(range(len(COMMANDS)))
    valid_systems = ["*"]  # noqa: RUF012
    valid_prog_environs = ["*"]  # noqa: RUF012

    @run_after("init")
    def choose_command(self) -> None:
        self.executable = COMMANDS[self.index]

    @sanity_function
    def exited_well(self) -> bool:
        # Slurm records exit code 0 for a job whose node failed.
        return sn.all([sn.assert_eq(self.job.state, "COMPLETED"), sn.assert_eq(self.job.exitcode, 0)])
