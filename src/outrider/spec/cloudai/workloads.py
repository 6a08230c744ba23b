"""One cloudai test, as the keys of a job."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from outrider.spec import values
from outrider.spec.cloudai.fields import Fields, number
from outrider.spec.cloudai.system import System, slurm_options
from outrider.spec.kinds import list_of
from outrider.spec.matrix import SETTING_KEYS
from outrider.spec.messages import Place, quoted

# What cloudai passes to nccl-tests unless told otherwise, in its order.
_NCCL_DEFAULTS = {
    "nthreads": 1,
    "ngpus": 1,
    "minbytes": "32M",
    "maxbytes": "32M",
    "stepbytes": "1M",
    "op": "sum",
    "datatype": "float",
    "root": 0,
    "iters": 20,
    "warmup_iters": 5,
    "agg_iters": 1,
    "average": 1,
    "parallel_init": 0,
    "check": 1,
    "blocking": 0,
    "cudagraph": 0,
}
_NCCL_OLD_IMAGE = "nvcr.io/nvidia/pytorch:24.02-py3"
_NCCL_PROGRAMS = {"alltoallv_perf_mpi": "/opt/nccl-tests/build/alltoallv_perf"}
_NCCL_NOT_ARGUMENTS = ("min_busbw", "use_deepep_matrix", "alltoallv_matrix_container_path")

_ADVICE = {
    "git_repos": "see [workspaces]",
    "min_busbw": "for a floor, set metrics.busbw_avg.min",
    "sol": "for a floor, set a metric's `min`",
}
_PLAIN_VARIABLE = re.compile(r"\$\w+|\$\{\w+\}")


class Workload:
    """Takes from `test` the keys that say what runs, and builds `job` from them."""

    def __init__(self, test: Fields, system: System, placement: dict[str, Any]) -> None:
        self._test, self._system = test, system
        self._arguments = test.table("cmd_args")
        self._real_lists = test.take("dse_excluded_args", values.STRINGS.read, ())
        self._matrix: dict[str, Any] = {}
        self._srun: dict[str, Any] = {}
        self.job: dict[str, Any] = {"command": None, **placement}

    def build(self, template: str) -> dict[str, Any]:
        self._take_node_count()
        exports = self._take_environment()
        self._srun = slurm_options(self._test, "extra_srun_args", self.job)
        command = BUILDERS[template](self)
        self.job["command"] = "\n".join([*exports, command])
        if "/cloudai_" in self.job["command"]:
            self._test.note("the /cloudai_* folders are not mounted; write results to $OUTRIDER_OUTPUT_DIR")
        if self._test.rest.get("agent") == "grid_search":  # which is what a matrix is
            del self._test.rest["agent"]
        self._arguments.finish(_ADVICE)
        self._test.finish(_ADVICE)
        return self.job | {"matrix": self._matrix, "slurm": {"srun": self._srun}}

    def _take_node_count(self) -> None:
        counts = self._test.rest.pop("num_nodes", 1)
        place = self._test.place.at("num_nodes")
        if "nodes" in self.job:  # a node list overrides it
            return
        if isinstance(counts, list) and counts:
            self._matrix["nodes"] = list(dict.fromkeys(number(1)(count, place) for count in counts))
        elif number(1)(counts, place) > 1:
            self.job["nodes"] = number(1)(counts, place)

    def _take_environment(self) -> list[str]:
        """cloudai exports each value in double quotes, so one with a $ in it has to go through the shell here too."""
        own = self._test.table("extra_env_vars")
        env, exports = self.job.setdefault("env", {}), []
        for name, value in (self._system.env | own.rest).items():
            place = own.place.at(name)
            choices = _scalars(value, place)
            if not re.fullmatch(values.IDENTIFIER_PATTERN, name):
                own.note(f"not carried over: {quoted(name)}, which cannot name a variable")
            elif isinstance(value, list):
                self._matrix[name] = list(dict.fromkeys(choices))
            elif needs_shell(value):
                exports.append(f'export {name}="{value}"')
            elif name in own.rest:
                env[name] = choices[0]
        return exports

    def _choices(self, name: str, default: Any = None) -> list[str]:
        """The values of one of `cmd_args`: several in a sweep."""
        if default is not None:
            self._arguments.rest.setdefault(name, default)
        choices: list[str] = self._arguments.require(name, _scalars)
        if f"cmd_args.{name}" in self._real_lists:
            return [",".join(choices)]
        return list(dict.fromkeys(choices))

    def _word(self, name: str, choices: list[str]) -> str:
        """One word of the shell command. In a sweep it is the matrix's variable."""
        if len(choices) == 1:
            return f'"{choices[0]}"' if _PLAIN_VARIABLE.fullmatch(choices[0]) else shlex.quote(choices[0])
        key = re.sub("[^A-Za-z0-9_]", "_", name)
        while key in SETTING_KEYS or key in self._matrix or not key.isidentifier():
            key = f"arg_{key}"
        self._matrix[key] = choices
        return f'"${key}"'

    def _shell_text(self) -> str:
        choices = self._choices("cmd")
        return choices[0] if len(choices) == 1 else f"eval {self._word('cmd', choices)}"

    def _extra_arguments(self) -> list[str]:
        """Shell text, as in cloudai. Older files hold one string."""
        if isinstance(self._test.rest.get("extra_cmd_args"), str):
            return [self._test.take("extra_cmd_args", values.any_text)]
        extra = self._test.table("extra_cmd_args")
        return [f"{key} {extra.take(key, values.scalar)}".strip() for key in list(extra.rest)]

    def _use_container(self, default_image: str | None = None) -> None:
        images = self._choices("docker_image_url", default_image)
        if self._system.scheduler != "slurm":  # the # is Pyxis's own spelling
            images = [image.replace("#", "/") for image in images]
        if len(images) == 1:
            self.job["image"] = images[0]
        else:
            self._matrix["image"] = images
        mounts = list(self._test.take("extra_container_mounts", values.STRINGS.read, ()))
        topology = (self._system.env | self.job["env"]).get("NCCL_TOPO_FILE")
        for mount in [*mounts, topology] if isinstance(topology, str) else mounts:
            written = mount if ":" in mount else f"{mount}:{mount}"
            if re.fullmatch(values.MOUNT.schema["pattern"], written) and not needs_shell(written):
                self.job.setdefault("mounts", []).append(written)
            else:
                self._test.note(f"not carried over: the mount {quoted(mount)}; write it as SRC:DST[:ro] in `mounts`")
        self.job.setdefault("gpus", self._system.gpus)
        if self._system.scheduler == "slurm" and not self._system.mount_home:
            self._srun.setdefault("no-container-mount-home", True)

    def _use_mpi(self) -> None:
        if self._system.scheduler == "slurm":
            self.job.setdefault("tasks", self._system.tasks or 1)
            self._srun.setdefault("mpi", self._system.mpi)
        else:
            self._test.note("Outrider starts MPI ranks only on Slurm; here the command runs once on each node")

    def sleep(self) -> str:
        return f"sleep {self._word('seconds', self._choices('seconds', 5))}"

    def nccl(self) -> str:
        self._use_container(_NCCL_OLD_IMAGE)
        self.job["parser"] = "nccl"
        programs = self._choices("subtest_name", "all_reduce_perf_mpi")
        with_mpi = any("_mpi" in program for program in programs)
        if with_mpi:
            self._use_mpi()
        elif (self.job.pop("nodes", 1), self._matrix.pop("nodes", [1])) != (1, [1]):
            self._test.note("a program without `_mpi` runs as one process, so the job asks for one node")
        if with_mpi and not all("_mpi" in program for program in programs):
            self._test.note("the programs without `_mpi` in this sweep are started like those with it")
        words = [self._word("subtest_name", [_NCCL_PROGRAMS.get(program, program) for program in programs])]
        for name in _NCCL_DEFAULTS | self._arguments.rest:
            if name not in _NCCL_NOT_ARGUMENTS and not isinstance(self._arguments.rest.get(name), dict):
                option = "-g" if name == "ngpus" and not with_mpi else shlex.quote(f"--{name}")
                words += [option, self._word(name, self._choices(name, _NCCL_DEFAULTS.get(name)))]
        return " ".join(words + self._extra_arguments())

    def container(self) -> str:
        self._use_container()
        self._use_mpi()
        return " ".join([self._shell_text(), *self._extra_arguments()])

    def shell(self) -> str:
        command = self._shell_text()
        if re.search(r"\bsrun\b", command):
            self._test.note("its command calls srun, but will itself run in a job step; move it to a `script`")
        if "nodes" in self._matrix or self.job.get("nodes", 1) > 1:  # cloudai runs it once, on the first node
            return f'[ "$OUTRIDER_NODE_RANK" = 0 ] || exit 0\n{command}'
        return command


BUILDERS: dict[str, Callable[[Workload], str]] = {
    "Sleep": Workload.sleep,
    "NcclTest": Workload.nccl,
    "SlurmContainer": Workload.container,
    "BashCmd": Workload.shell,
}


def _scalars(value: Any, place: Place) -> list[str]:
    if value == []:
        raise place.error("the list is empty")
    return list(list_of(values.SCALAR).read(value, place))


def needs_shell(value: object) -> bool:
    return isinstance(value, str) and ("$" in value or "`" in value)
