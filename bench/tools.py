"""One batch of jobs, said in the words of each tool."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import environments
from bench.context import Bench
from bench.processes import BenchError, Command

_PEERS = Path(__file__).with_name("peers")


@dataclass(frozen=True)
class Batch:
    command: str  # for a shell; {index} stands for the job's number, from 0
    count: int
    chained: bool = False  # each job needs the one before

    def commands(self) -> list[str]:
        return [self.command.format(index=index) for index in range(self.count)]

    def write(self, folder: Path) -> Path:
        path = folder / "commands.json"
        path.write_text(json.dumps(self.commands()))
        return path


class Tool(ABC):
    name: str

    @abstractmethod
    def command(self, batch: Batch, folder: Path) -> Command:
        """What runs the batch and waits for it. Run a second time, it picks up as well as the tool can."""

    @abstractmethod
    def verdicts(self, folder: Path) -> dict[int, bool]:
        """Whether each job passed, by the tool's own account. It may have none."""

    def seconds(self, batch: Batch, folder: Path) -> float:
        took = self.command(batch, folder).seconds()
        if (passed := sum(self.verdicts(folder).values())) != batch.count:
            raise BenchError(f"{self.name} passed {passed} of {batch.count} jobs; see {folder}")
        return took


class Outrider(Tool):
    name = "Outrider"

    def __init__(self, bench: Bench, *options: str) -> None:
        self._bench, self._environment, self._options = bench, bench.outrider, options

    def command(self, batch: Batch, folder: Path) -> Command:
        if batch.chained:
            scenario = "".join(
                f"[jobs.job{index}]\ncommand = {json.dumps(command)}\n" + f'needs = ["job{index - 1}"]\n' * bool(index)
                for index, command in enumerate(batch.commands())
            )
        else:
            command = json.dumps(batch.command.format(index="$OUTRIDER_INDEX"))
            scenario = f"[jobs.job]\ncommand = {command}\nrepeat = {batch.count}\n"
        (folder / "scenario.toml").write_text(scenario)
        words = ["outrider", "run", "scenario.toml", "--out", "run", *self._options]
        return self._bench.command(words, folder, self._environment)

    def verdicts(self, folder: Path) -> dict[int, bool]:
        path = folder / "run/results.json"
        jobs = json.loads(path.read_bytes())["jobs"] if path.exists() else []
        return {int(job["name"].strip("job[]")): job["outcome"] == "passed" for job in jobs}


class Submitit(Tool):
    def __init__(self, bench: Bench, *options: str, name: str = "submitit") -> None:
        self.name = name
        self._bench, self._environment, self._options = bench, environments.peer("submitit"), options

    def command(self, batch: Batch, folder: Path) -> Command:
        words: list[str | Path] = ["python", _PEERS / "submitit_driver.py", batch.write(folder), *self._options]
        return self._bench.command(words, folder, self._environment)

    def verdicts(self, folder: Path) -> dict[int, bool]:
        path = folder / "verdicts.json"
        return dict(enumerate(json.loads(path.read_text()))) if path.exists() else {}


class ReFrame(Tool):
    def __init__(self, bench: Bench, *, retries: int = 0) -> None:
        self.name = "ReFrame, retrying" if retries else "ReFrame"
        self._bench, self._environment, self._retries = bench, environments.peer("ReFrame"), retries

    def command(self, batch: Batch, folder: Path) -> Command:
        batch.write(folder)
        (folder / "settings.yaml").write_text(json.dumps(self._settings(batch)))
        words: Sequence[str | Path] = [
            *("reframe", "--config-file=settings.yaml", "--report-file=report.json", f"--max-retries={self._retries}"),
            *("--checkpath", _PEERS / "reframe_checks.py", "--run"),
        ]
        return self._bench.command(words, folder, self._environment)

    def verdicts(self, folder: Path) -> dict[int, bool]:
        path = folder / "report.json"
        runs = json.loads(path.read_text())["runs"] if path.exists() else []
        # A retry is a later run, and so has the last word.
        return {case["index"]: case["result"] == "pass" for run in runs for case in run["testcases"]}

    def _settings(self, batch: Batch) -> dict[str, object]:
        transient = ["Socket timed out", "Unable to contact slurm controller"] if self._retries else []
        partition = {
            "name": "normal",
            "scheduler": "slurm",
            "launcher": "local",  # no srun, as with the others
            "environs": ["builtin"],
            "max_jobs": batch.count,
            "sched_options": {"resubmit_on_errors": transient},
        }
        return {"systems": [{"name": "lab", "hostnames": [".*"], "partitions": [partition]}]}
