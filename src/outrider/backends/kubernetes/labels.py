"""The marks on our objects. Other processes and later versions find a run by them, so they never change."""

import getpass
import os
import re
from collections.abc import Mapping

RUN = "outrider/run"
USER = "outrider/user"
JOB_NAME = "batch.kubernetes.io/job-name"  # Kubernetes puts these three on a Job's pods
JOB_UID = "batch.kubernetes.io/controller-uid"
RANK = "batch.kubernetes.io/job-completion-index"

# Annotations, since a label holds only 63 plain characters.
JOB = "outrider/job"
RUN_FOLDER = "outrider/run-folder"
RUN_HOST = "outrider/run-host"
LEASE = "outrider/lease"  # the agent sees this one and the next as files
CONTROL = "outrider/control"


def user_label(environ: Mapping[str, str]) -> str:
    try:
        name = environ.get("LOGNAME") or environ.get("USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = ""
    return re.sub(r"[^A-Za-z0-9._-]", "_", name)[:63].strip("._-") or str(os.getuid())
