"""Streams, folders and paths that are not as a command would wish."""

import subprocess

import pytest

from tests.support import OUTRIDER, is_alive

pytestmark = pytest.mark.system


def shell(line):
    """`line` runs in bash, where `outrider` is ours. Returns its status and its standard error."""
    script = f'program=("$@"); outrider() {{ "${{program[@]}}" "$@"; }}; set -o pipefail; {line}'
    done = subprocess.run(["bash", "-c", script, "bash", *OUTRIDER], capture_output=True, text=True, timeout=240)
    assert "Traceback" not in done.stderr
    assert "Exception ignored" not in done.stderr
    return done.returncode, done.stderr


def test_a_closed_full_or_abandoned_stdout_gives_an_honest_status(project):
    assert shell("outrider run -- seq 200000 >&- <&-") == (0, "")
    assert shell("outrider logs command | head -1") == (141, "")
    for command in ("logs command", "status --json"):
        assert shell(f"outrider {command} > /dev/full") == (75, "outrider: No space left on device\n")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("mkdir gone; cd gone; rmdir ../gone; outrider run -- true", "the working directory has been deleted"),
        ("mkdir $'\\xff'; cd $'\\xff'; outrider run --out ../run -- true", "is not valid UTF-8"),
        ("mkdir run; touch run/journal; outrider run --out run -- true", "choose another with --out"),
        ("ln -s loop loop; outrider run --out loop -- true", "cannot read"),
    ],
)
def test_a_folder_that_cannot_be_used_is_bad_input(project, line, complaint):
    status, errors = shell(line)

    assert status == 2
    assert complaint in errors


def test_a_reader_that_does_not_read_keeps_no_signal_from_the_runner(project):
    command = [*OUTRIDER, "run", "--out", "run", "--", "sh", "-c", "seq 200000; echo a $$ >> starts; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as runner:
        ((_, pid),) = project.starts(at_least=1)
        runner.stdout.read(1)

        runner.terminate()

        assert runner.wait(60) == 143
    assert not is_alive(pid)
