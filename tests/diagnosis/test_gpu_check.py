import shlex

import pytest

from outrider.node import gpu_check

TWO_GPUS = "GPU 0: H100 (UUID: GPU-a)\nGPU 1: H100 (UUID: GPU-b)"
HEALTHY = {
    "-L": TWO_GPUS,
    "ecc": "0:1B, 0, [N/A]",
    "remapped": "0:1B, No, 0",
    "throttle": "0:1B, Not Active, Not Active",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a stand-in nvidia-smi, with this shell code, alone on the path."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def write(code):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return write


def answering(answers):
    arms = "".join(f"*{key}*) echo {shlex.quote(text)};;\n" for key, text in (HEALTHY | answers).items())
    return f'case "$1" in\n{arms}esac'


@pytest.mark.parametrize(
    ("answers", "gpus", "status", "message"),
    [
        ({}, 2, 0, "passed: 2 found"),
        ({}, 0, 0, "passed"),
        ({"remapped": 'Field "remapped_rows.failure" is not a valid field to query.'}, 2, 0, "passed"),
        ({"-L": TWO_GPUS + "\n  MIG 1g Device 0: (UUID: MIG-a)\n  MIG 1g Device 1: (UUID: MIG-b)"}, 3, 0, "3 found"),
        ({}, 8, 1, "asks for 8 GPUs, and nvidia-smi finds 2"),
        ({"-L": "No devices found."}, 0, 1, "finds no GPU"),
        ({"-L": TWO_GPUS + "\nUnable to determine the device handle for gpu 0:3B: Unknown Error"}, 2, 1, "gpu 0:3B"),
        ({"ecc": "0:1B, 0, No\n0:3B, 4, No"}, 2, 1, "GPU 0:3B has uncorrected ECC errors (4)"),
        ({"ecc": "0:1B, [GPU requires reset], No"}, 2, 1, "requires reset"),
        ({"remapped": "0:1B, 1, 0"}, 2, 1, "failed to remap"),
        ({"remapped": "0:1B, No, Yes"}, 2, 1, "needs a reset"),
        ({"throttle": "0:1B, Active, Not Active"}, 2, 1, "slowed by heat"),
    ],
)
def test_the_check_says_what_it_found(install, capsys, answers, gpus, status, message):
    install(answering(answers))
    assert gpu_check.main(gpus) == status
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (None, "cannot run nvidia-smi"),
        ("echo 'Driver/library version mismatch' >&2; exit 18", "version mismatch"),
        ("exit 9", "status 9"),
    ],
)
def test_a_broken_nvidia_smi_fails_the_check(install, capsys, code, message):
    if code:
        install(code)
    assert gpu_check.main(1) == 1
    assert message in capsys.readouterr().out


def test_a_hung_nvidia_smi_fails_the_check(install, capsys, monkeypatch):
    monkeypatch.setattr(gpu_check, "_TIMEOUT", 0.05)
    install("exec /bin/sleep 60")
    assert gpu_check.main(1) == 1
    assert "no answer" in capsys.readouterr().out
