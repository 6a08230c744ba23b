"""The part of a pod that depends only on the job: what it asks for, what it mounts, and where it may run."""

from outrider.backends.kubernetes.objects import CONTAINER
from outrider.backends.kubernetes.options import Manifest, Options, patched
from outrider.backends.kubernetes.storage import Storage
from outrider.model.plan import Job

DEFAULT_GRACE = 30


def pod_spec(job: Job, options: Options, storage: Storage, folders: list[str]) -> Manifest:
    """Our container comes first. The user's patches are not yet in it."""
    volumes, mounts = storage.volumes(job, options, folders)
    container = {"name": CONTAINER, "image": job.image, "resources": _resources(job, options), "volumeMounts": mounts}
    spec: Manifest = {"restartPolicy": "Never", "containers": [container], "volumes": volumes}
    if job.gpus:
        spec["tolerations"] = [{"key": options.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}]
    if not options.pod["spec"].get("hostPID"):
        # Makes the pause container PID 1. A command in that place would ignore SIGTERM and collect zombies.
        spec["shareProcessNamespace"] = True
    if options.pod["spec"].get("hostNetwork"):
        spec["dnsPolicy"] = "ClusterFirstWithHostNet"  # or else the ranks could not look each other up
    return spec


def with_patches(spec: Manifest, options: Options) -> Manifest:
    containers = [patched(spec["containers"][0], options.container)]
    result: Manifest = patched({**spec, "containers": containers}, options.pod["spec"])
    return result


def grace_of(options: Options) -> int:
    return int(options.pod["spec"].get("terminationGracePeriodSeconds", DEFAULT_GRACE))


def _resources(job: Job, options: Options) -> Manifest:
    limits = {
        name: str(amount) for name, amount in (("memory", job.memory), (options.gpu_resource, job.gpus)) if amount
    }
    # A limit on CPU would only throttle the job.
    requests = {**limits, "cpu": str(job.cpus)} if job.cpus else limits
    return {name: dict(amounts) for name, amounts in (("requests", requests), ("limits", limits)) if amounts}
