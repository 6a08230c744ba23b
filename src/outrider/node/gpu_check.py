"""The ready preflight check, `preflight = "outrider:gpu"`: are this node's NVIDIA GPUs all there, and sound?"""

from __future__ import annotations

import subprocess

_TIMEOUT = 60.0

# For each query, the fields in which anything but zero or "no" is a fault, and what it then means.
# Drivers and GPUs differ in what they can tell, so a query or a value that is not supported is no fault.
_HEALTH = (
    (
        "--query-gpu=pci.bus_id",
        {
            "ecc.errors.uncorrected.volatile.total": "has uncorrected ECC errors",
            "retired_pages.pending": "has memory pages waiting to be retired, and needs a reset",
        },
    ),
    (
        "--query-remapped-rows=gpu_bus_id",
        {
            "remapped_rows.failure": "has failed to remap a faulty memory row",
            "remapped_rows.pending": "has memory rows waiting to be remapped, and needs a reset",
        },
    ),
    (
        "--query-gpu=pci.bus_id",
        {
            "clocks_throttle_reasons.hw_thermal_slowdown": "is slowed by heat",
            "clocks_throttle_reasons.hw_power_brake_slowdown": "is slowed by its power supply",
        },
    ),
)
_BROKEN_VALUES = ("gpu is lost", "requires reset", "unknown error", "err!")


class _NoAnswerError(Exception):
    pass


def main(expected_gpus: int) -> int:
    """Print what is wrong, or else that all is well. Return the exit status."""
    try:
        count = _count_gpus()
        faults = [fault for query, meanings in _HEALTH for fault in _faults(query, meanings)]
    except _NoAnswerError as error:
        count, faults = expected_gpus, [str(error)]
    if count < expected_gpus:
        faults.append(f"the job asks for {expected_gpus} GPUs, and nvidia-smi finds {count}")
    for fault in faults:
        print(f"GPU check failed: {fault}", flush=True)
    if not faults:
        print(f"GPU check passed: {count} found, none reports a fault", flush=True)
    return 1 if faults else 0


def _count_gpus() -> int:
    """A GPU that is split by MIG counts once for each of its parts."""
    status, output = _nvidia_smi("-L")
    if status != 0 or any(value in output.lower() for value in _BROKEN_VALUES):
        complaints = [line for line in output.splitlines() if "UUID" not in line]
        raise _NoAnswerError(" ".join(" ".join(complaints).split()) or f"nvidia-smi exited with status {status}")
    parts: list[int] = []
    for line in output.splitlines():
        if line.startswith("GPU "):
            parts.append(0)
        elif parts and line.lstrip().startswith("MIG "):
            parts[-1] += 1
    if not parts:
        raise _NoAnswerError("nvidia-smi finds no GPU")
    return sum(count or 1 for count in parts)


def _faults(query: str, meanings: dict[str, str]) -> list[str]:
    _, output = _nvidia_smi(",".join([query, *meanings]), "--format=csv,noheader")
    faults = []
    for line in output.splitlines():
        gpu, *values = (cell.strip() for cell in line.split(","))
        if any(value in line.lower() for value in _BROKEN_VALUES):
            faults.append(f"a GPU does not answer: {line.strip()}")
        elif len(values) == len(meanings):
            faults += [
                f"GPU {gpu} {text} ({value})" for text, value in zip(meanings.values(), values) if _is_set(value)
            ]
    return faults


def _is_set(value: str) -> bool:
    return int(value) > 0 if value.isdecimal() else value.lower() in ("yes", "active")


def _nvidia_smi(*arguments: str) -> tuple[int, str]:
    try:
        process = subprocess.Popen(
            ["nvidia-smi", *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        raise _NoAnswerError(f"cannot run nvidia-smi: {error.strerror}") from None
    try:
        output, _ = process.communicate(timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()  # and no wait: a process that is stuck in the driver never ends
        raise _NoAnswerError(f"nvidia-smi gave no answer in {_TIMEOUT:g} s") from None
    return process.returncode, output.decode(errors="replace")
