"""Finding the cluster and the user, in kubectl's order: KUBECONFIG, ~/.kube/config, then the pod's own account."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml
from lightkube.config import models

from outrider.model.errors import InputError
from outrider.model.plan import Frozen

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Server(models.Cluster):
    server: str = ""
    tls_server_name: str | None = msgspec.field(name="tls-server-name", default=None)
    proxy_url: str | None = msgspec.field(name="proxy-url", default=None)


class User(models.User):
    act_as: str | None = msgspec.field(name="as", default=None)
    act_as_groups: tuple[str, ...] = msgspec.field(name="as-groups", default=())


class Access(Frozen):
    server: Server
    user: User
    namespace: str


def find_access(environ: Mapping[str, str], context: str | None = None) -> Access:
    named = [Path(path).expanduser() for path in environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    paths = named or [Path(environ.get("HOME") or Path.home(), ".kube", "config")]
    if present := [path.absolute() for path in paths if path.exists()]:
        try:
            return _from_files(present, context)
        except (OSError, ValueError, yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            # The parser's own message quotes the line, which may hold a token.
            problem = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else repr(error)
            raise InputError(f"cannot read the kubeconfig {_listed(present)}: {problem}") from None
    if not named and not context and "KUBERNETES_SERVICE_HOST" in environ:
        return _from_pod(environ)
    raise InputError(f"found no kubeconfig at {_listed(paths)}; set KUBECONFIG to the file that kubectl uses")


def _from_files(paths: list[Path], name: str | None) -> Access:
    known: dict[str, dict[str, Any]] = {"cluster": {}, "user": {}, "context": {}}
    for path in paths:  # the first file to define something wins
        document = yaml.safe_load(path.read_bytes()) or {}
        name = name or document.get("current-context")
        for kind, entries in known.items():
            for entry in document.get(f"{kind}s") or ():
                entries.setdefault(entry["name"], _anchored(entry.get(kind) or {}, path.parent))

    def look_up(kind: str, wanted: str | None) -> Any:
        if wanted not in known[kind]:
            problem = f"has no {kind} `{wanted}`" if wanted else f"selects no {kind}"
            raise InputError(f"the kubeconfig {_listed(paths)} {problem}; it has {', '.join(known[kind]) or 'none'}")
        return known[kind][wanted]

    context = look_up("context", name)
    server = msgspec.convert(look_up("cluster", context.get("cluster")), Server)
    if not server.server.startswith(("https://", "http://")):
        raise InputError(f"the cluster `{context['cluster']}` in {_listed(paths)} needs a `server` URL")
    user = msgspec.convert(look_up("user", context["user"]), User) if context.get("user") else User()
    return Access(server, user, context.get("namespace") or "default")


def _anchored(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Paths are relative to the file that holds them."""
    entry.update({key: str(folder / entry[key]) for key in _FILE_KEYS if entry.get(key)})
    if entry.get("exec") and os.sep in entry["exec"]["command"]:
        entry["exec"]["command"] = str(folder / entry["exec"]["command"])
    return entry


def _from_pod(environ: Mapping[str, str]) -> Access:
    try:
        namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()
    except OSError as error:
        raise InputError("this pod has no service account token; mount one, or set KUBECONFIG") from error
    host, port = environ["KUBERNETES_SERVICE_HOST"], environ.get("KUBERNETES_SERVICE_PORT", "443")
    url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    server = Server(server=url, certificate_auth=str(SERVICE_ACCOUNT / "ca.crt"))
    return Access(server, User(token_file=str(SERVICE_ACCOUNT / "token")), namespace)


def _listed(paths: list[Path]) -> str:
    return os.pathsep.join(map(str, paths))
