"""The lab's Ray cluster, handled without Outrider's help."""

import json
import math
import os
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

from outrider.backends.ray.session import DELETE_DELAY
from tests.support import ROOT, wait_until

# What `ray drain-node` calls, without the two seconds that the command takes to start.
_DRAIN = """
import os, sys, time
from ray._raylet import GcsClient
PREEMPTION = 2
deadline = int((time.time() + float(sys.argv[2])) * 1000)
assert GcsClient(address=os.environ["RAY_LAB_GCS"]).drain_node(sys.argv[1], PREEMPTION, "test", deadline)[0]
"""


def call(path, method="GET", body=None):
    token = (Path.home() / ".ray/auth_token").read_text().strip()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["RAY_API_SERVER_ADDRESS"] + path, body, headers, method=method)
    with urllib.request.urlopen(request, timeout=120) as reply:
        return reply.read()


def jobs():
    """Less the empty record that a slow head may write for a job that was deleted just after its end."""
    listed = json.loads(call("/api/jobs/"))
    return [job for job in listed if job["submission_id"] and job.get("entrypoint") != "Entrypoint not found."]


def live_jobs():
    return [job["submission_id"] for job in jobs() if job["status"] in ("PENDING", "RUNNING")]


def clear_jobs():
    for name in live_jobs():
        call(f"/api/jobs/{name}/stop", "POST")
    wait_until(lambda: all(time.time() - (job["end_time"] or math.inf) / 1000 > DELETE_DELAY for job in jobs()), 120)
    for job in jobs():
        call(f"/api/jobs/{job['submission_id']}", "DELETE")


def workers():
    """The ids of the living ones, by name."""
    nodes = json.loads(call("/api/v0/nodes?detail=1"))["data"]["result"]["result"]
    living = (node for node in nodes if node["state"] == "ALIVE" and not node["is_head_node"])
    return {node["labels"]["lab/node"]: node["node_id"] for node in living}


def control(verb, node):
    subprocess.run([ROOT / "lab/ray.sh", verb, os.environ["LAB_DIR"], node], check=True, timeout=240)


def drain(node, seconds=120):
    python = Path(shutil.which("ray")).with_name("python")  # the lab's; ours has no Ray
    subprocess.run([python, "-c", _DRAIN, workers()[node], str(seconds)], check=True, timeout=120)


def revive(node):
    """Start a node that is dead or drained, or was never there."""
    wait_until(lambda: node not in workers())
    control("kill", node)
    control("start", node)
    wait_until(lambda: node in workers())
