"""Run a JSON list of shell commands on Slurm with submitit, and write whether each passed to verdicts.json."""

# submitit is installed only in its own environment.
# mypy: disable-error-code="import-not-found"

import argparse
import json
import pickle
from pathlib import Path
from typing import Any

import submitit
from submitit.helpers import CommandFunction

SUBMITTED = Path("jobs.pickle")  # lets a second start wait for the first one's jobs


def submit(commands: list[str], options: argparse.Namespace) -> list[Any]:
    executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
    executor.update_parameters(timeout_min=60, slurm_array_parallelism=len(commands), slurm_use_srun=False)
    if options.setup:
        executor.update_parameters(slurm_setup=[options.setup])
    functions = [CommandFunction(["sh", "-c", command]) for command in commands]
    if not options.chain:
        return list(executor.submit_array(functions))
    jobs = []
    for function in functions:
        jobs.append(executor.submit(function))
        if options.chain == "dependency":
            executor.update_parameters(slurm_dependency=f"afterok:{jobs[-1].job_id}")
        else:
            jobs[-1].result()
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", type=Path)
    parser.add_argument("--chain", choices=["result", "dependency"], help="how each job waits for the one before")
    parser.add_argument("--setup", help="a line for the batch script, ahead of Python")
    options = parser.parse_args()
    if SUBMITTED.exists():
        jobs = pickle.loads(SUBMITTED.read_bytes())
    else:
        jobs = submit(json.loads(options.commands.read_text()), options)
        SUBMITTED.write_bytes(pickle.dumps(jobs))
    Path("verdicts.json").write_text(json.dumps([job.exception() is None for job in jobs]))


if __name__ == "__main__":
    main()
