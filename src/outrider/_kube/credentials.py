"""Credentials from a kubeconfig's `exec` plugin, which is how EKS, GKE, AKS and Teleport sign users in."""

import asyncio
import json
import ssl
import subprocess
import tempfile
import threading
from collections.abc import AsyncGenerator, Generator, Mapping
from datetime import UTC, datetime

import httpx2 as httpx
import msgspec
from lightkube.config.models import UserExec

from outrider._kube.config import Server
from outrider._kube.errors import CredentialsError

_PLUGIN_TIMEOUT = 60.0


class _Credential(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None

    @property
    def expired(self) -> bool:
        return self.expiration_timestamp is not None and self.expiration_timestamp <= datetime.now(UTC)


class _Reply(msgspec.Struct):
    status: _Credential


class PluginAuth(httpx.Auth):
    """Runs the plugin again when its credential expires or is refused, and only once however many requests wait."""

    def __init__(self, plugin: UserExec, server: Server, tls: ssl.SSLContext, environ: Mapping[str, str]) -> None:
        self._plugin, self._server, self._tls, self._environ = plugin, server, tls, environ
        self._lock = threading.Lock()
        self._credential: _Credential | None = None

    def sync_auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        used = self._sign(request)
        if (yield request).status_code == httpx.codes.UNAUTHORIZED:
            self._sign(request, refused=used)
            yield request

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        used = await asyncio.to_thread(self._sign, request)
        if (yield request).status_code == httpx.codes.UNAUTHORIZED:
            await asyncio.to_thread(self._sign, request, used)
            yield request

    def _sign(self, request: httpx.Request, refused: _Credential | None = None) -> _Credential:
        with self._lock:
            if self._credential is None or self._credential is refused or self._credential.expired:
                self._credential = self._fetch()
            if self._credential.token:
                request.headers["Authorization"] = f"Bearer {self._credential.token}"
            return self._credential

    def _fetch(self) -> _Credential:
        try:
            credential = msgspec.json.decode(self._run(), type=_Reply).status
            if credential.client_certificate_data:
                with tempfile.NamedTemporaryFile("w") as pem:  # ssl reads keys only from files
                    print(
                        credential.client_certificate_data, credential.client_key_data, sep="\n", file=pem, flush=True
                    )
                    self._tls.load_cert_chain(pem.name)
        except (msgspec.DecodeError, ssl.SSLError) as error:
            raise self._failure(f"gave no usable credential: {error}") from None
        return credential

    def _run(self) -> bytes:
        plugin = self._plugin
        spec = {"interactive": False, "cluster": msgspec.to_builtins(self._server)}
        info = {"apiVersion": plugin.apiVersion, "kind": "ExecCredential", "spec": spec}
        environ = {**self._environ, **{entry.name: entry.value for entry in plugin.env or ()}}
        try:
            done = subprocess.run(
                [plugin.command, *(plugin.args or ())],
                env={**environ, "KUBERNETES_EXEC_INFO": json.dumps(info)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PLUGIN_TIMEOUT,
            )
        except OSError as error:
            raise self._failure(f"cannot run: {error.strerror}. {plugin.installHint or ''}".strip()) from None
        except subprocess.TimeoutExpired:
            raise self._failure(f"gave no answer in {_PLUGIN_TIMEOUT:g} s; sign in with kubectl first") from None
        if done.returncode:
            raise self._failure(f"exited with status {done.returncode}: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def _failure(self, problem: str) -> CredentialsError:
        return CredentialsError(f"the kubeconfig's credential plugin `{self._plugin.command}` {problem}")
