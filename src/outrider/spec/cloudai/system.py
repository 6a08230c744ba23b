"""cloudai's system file, and the Slurm arguments and node lists that refer to it."""

import re
import shlex
from dataclasses import dataclass, field
from typing import Any

from outrider.model import hostlist
from outrider.spec import values
from outrider.spec.cloudai.fields import Fields, number
from outrider.spec.kinds import merged
from outrider.spec.messages import quoted

_BACKENDS = {"slurm": "slurm", "standalone": "local", "kubernetes": "kubernetes"}
_LONG_NAMES = {
    "-A": "--account",
    "-C": "--constraint",
    "-c": "--cpus-per-task",
    "-l": "--label",
    "-m": "--distribution",
    "-p": "--partition",
    "-q": "--qos",
}
# Slurm options that Outrider sets itself, from these job keys.
_JOB_KEYS = {
    "nodes": "nodes",
    "ntasks": "tasks",
    "ntasks-per-node": "tasks",
    "gpus-per-node": "gpus",
    "time": "time_limit",
    "mem": "memory",
    "nodelist": "hosts",
    "exclude": "exclude",
    "exclusive": "exclusive",
    "chdir": "cwd",
    "container-image": "image",
    "container-mounts": "mounts",
}
_NOT_FOR_USERS = ("array", "error", "job-name", "open-mode", "output", "quiet", "requeue", "wait", "wrap")
_ADVICE = {
    "install_path": "nothing is installed",
    "output_path": "give `outrider run` a folder with --out",
    "kube_config_path": "set KUBECONFIG",
}


@dataclass
class System:
    """With no file: cloudai's defaults for Slurm, and no cluster."""

    name: str = ""
    scheduler: str = "slurm"
    cluster: dict[str, Any] = field(default_factory=dict)  # its [clusters.NAME] table
    env: dict[str, Any] = field(default_factory=dict)
    mpi: str = "pmix"
    gpus: int | None = None
    tasks: int | None = None
    mount_home: bool = False
    groups: dict[tuple[str, str], tuple[str, ...]] = field(default_factory=dict)  # by partition and name


def read_system(file: Fields) -> System:
    system = System(file.require("name", values.text), file.require("scheduler", values.text).lower())
    system.env = file.table("global_env_vars").rest
    system.gpus = file.take("gpus_per_node", number(0))
    if system.scheduler in _BACKENDS:
        system.cluster = {"backend": _BACKENDS[system.scheduler], "gpus": system.gpus}
    else:
        file.note(f"Outrider has no back end for the scheduler {quoted(system.scheduler)}; choose one with --cluster")
    if system.scheduler == "slurm":
        _read_slurm(file, system)
    elif system.scheduler == "kubernetes":
        system.cluster["kubernetes"] = {"namespace": file.take("default_namespace", values.text)}
        if file.take("use_host_network", values.flag):
            system.cluster["kubernetes"]["pod"] = {"hostNetwork": True}
    if system.cluster and (interval := file.take("monitor_interval", number(1))):
        system.cluster["poll_interval"] = f"{interval}s"
    file.finish(_ADVICE)
    return system


def _read_slurm(file: Fields, system: System) -> None:
    system.mpi = file.take("mpi", values.text, system.mpi)
    system.tasks = file.take("ntasks_per_node", number(1))
    system.mount_home = file.take("container_mount_home", values.flag, False)
    options = {"partition": file.take("default_partition", values.text)}
    options |= {key: file.take(key, values.any_text) or None for key in ("account", "distribution")}
    srun = slurm_options(file, "extra_srun_args", system.cluster)
    if "reservation" in srun:  # it belongs to the allocation, where cloudai also puts it
        options["reservation"] = srun.pop("reservation")
    system.mpi = srun.pop("mpi", system.mpi)
    system.cluster["slurm"] = merged(options, slurm_options(file, "extra_sbatch_args", system.cluster) | {"srun": srun})
    system.gpus, system.tasks = system.cluster["gpus"], system.cluster.pop("tasks", system.tasks)
    for partition in file.tables("partitions"):
        name = partition.require("name", values.text)
        partition.take("nodes", values.hosts)  # older files list them, and Slurm knows them anyway
        for group in partition.tables("groups"):
            system.groups[name, group.require("name", values.text)] = group.take("nodes", values.hosts, ())
            group.finish()
        partition.finish()


def slurm_options(fields: Fields, key: str, job: dict[str, Any]) -> dict[str, Any]:
    """Command-line arguments as native options. One that has a job key of its own goes into `job` instead."""
    try:
        words = shlex.split(" ".join(fields.take(key, values.STRINGS.read, ())))
    except ValueError as error:
        raise fields.place.at(key).error(f"a shell could not read it: {error}") from None
    options: dict[str, Any] = {}
    while words:
        word = words.pop(0)
        if word[:2] in _LONG_NAMES:
            word = _LONG_NAMES[word[:2]] + ("=" + word[2:] if word[2:] else "")
        name, equals, written = word.partition("=")
        value = written if equals else words.pop(0) if words and not words[0].startswith("-") else True
        if not re.fullmatch("--[a-z][a-z0-9-]+", name) or name[2:] in _NOT_FOR_USERS:
            fields.note(
                f"not carried over from `{key}`: {quoted(word if value is True or equals else f'{word} {value}')}"
            )
        elif name[2:] not in _JOB_KEYS:
            options[name[2:]] = value
        elif (setting := _as_job_value(name[2:], value)) is not None:
            job[_JOB_KEYS[name[2:]]] = setting
        else:
            fields.note(f"not carried over from `{key}`: {quoted(word)}; use the job key `{_JOB_KEYS[name[2:]]}`")
    return options


def _as_job_value(option: str, value: str | bool) -> Any:
    if isinstance(value, bool):
        return True if option == "exclusive" else None
    if option in ("ntasks-per-node", "gpus-per-node") and re.fullmatch("[1-9][0-9]{0,5}", value):
        return int(value)
    if option == "mem" and re.fullmatch("[1-9][0-9]*[KMGT]?", value):
        return value + "M" if value.isdigit() else value
    return value if option in ("nodelist", "exclude", "chdir") else None


def node_list(entry: Fields, system: System) -> dict[str, Any]:
    """The job keys for an entry's `nodes`, whose items are host lists or PARTITION:GROUP:COUNT."""
    items = entry.take("nodes", values.STRINGS.read, ())
    requests = [part.strip() for item in items for part in (item.split(",") if ":" in item else [item])]
    named = values.hosts([request for request in requests if ":" not in request], entry.place.at("nodes"))
    parts = [_from_group(request, entry, system) for request in requests if ":" in request]
    parts += [(len(named), named)] if named else []
    if not parts:
        return {}
    hosts = list(dict.fromkeys(host for _, names in parts for host in names))
    count = sum(count for count, _ in parts)
    if not all(names for _, names in parts):
        return {"nodes": count}
    if len(parts) > 1 and count < len(hosts):
        entry.note(f"its {count} nodes may be any out of `nodes` as a whole, and not so many out of each item")
    return {"nodes": count, "hosts": hostlist.compress(hosts)}


def _from_group(request: str, entry: Fields, system: System) -> tuple[int, tuple[str, ...]]:
    place = entry.place.at("nodes")
    match = re.fullmatch("([^:]+):([^:]+):(max_avail|[1-9][0-9]{0,5})", request)
    if not match:
        raise place.error(f"{quoted(request)} is neither a host list nor PARTITION:GROUP:COUNT")
    hosts = system.groups.get((match[1], match[2]), ())
    if not hosts and system.name:
        raise place.error(f"the system file has no group {quoted(match[2])} with nodes in partition {quoted(match[1])}")
    if not hosts:
        entry.note(f"{quoted(request)} names a group of the system file; without --system-config, any nodes will do")
    if match[3] != "max_avail":
        return int(match[3]), hosts
    entry.note(f"{quoted(request)} became {len(hosts) or 1} node(s), however many are free")
    return len(hosts) or 1, hosts
