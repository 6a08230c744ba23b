"""The kinds of job that the contract suite lacks, over ssh on the lab's Slurm."""

import pytest

from tests.ssh.conftest import Project
from tests.ssh.login_node import LoginNode
from tests.support import log_of, outrider

pytestmark = pytest.mark.slurm


def test_doctor_and_every_kind_of_job_work_in_a_folder_with_an_awkward_name(tmp_path, monkeypatch):
    with LoginNode(tmp_path, stand_in=False) as node:
        project, remote = Project(node, tmp_path / "project"), node.home / 'it\'s a "$dir" 100%j'
        monkeypatch.setenv("PATH", node.environ["PATH"])
        monkeypatch.chdir(project.folder)
        project.configure(slurm__ssh_dir=str(remote))
        (project.folder / "input").write_text("shipped\n")
        (project.folder / "job.sbatch").write_text("#!/bin/bash\n#SBATCH --nodes=2\nsrun cat input\n")
        project.write("""
            jobs.script.script = "job.sbatch"
            jobs.bare = { command = "cat input", bare = true }
            jobs.tasks = { command = "cat input", nodes = 2, tasks = 2 }
            jobs.check = { command = "cat input", each = "node" }
        """)

        assert f"shares {remote}" in outrider("doctor", "--cluster", "far", status=0).stdout
        project.run()

        said = sorted(log_of(project.out, job).split().count("shipped") for job in project.attempts())
        assert said == [1, 1, 1, 1, 1, 2, 4]
        assert (node.files(remote), node.ssh_processes()) == ([], [])
