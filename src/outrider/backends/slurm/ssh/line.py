"""The connection to the login node, made when it is first needed and again when it has dropped."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

from outrider.backends.slurm.pace import clock
from outrider.backends.slurm.site import KEPT_SETTINGS, SETTING_PREFIXES
from outrider.backends.slurm.ssh.connection import Connection, CutOffError, RefusedError
from outrider.backends.slurm.ssh.settings import Settings
from outrider.model.errors import InfraError

log = logging.getLogger("outrider.ssh")

PIECE = 2 << 20  # of files, in one call
TIMEOUT = 120.0  # lets a piece through at 20 kB/s; ssh notices a dead link sooner
# Where SSH_CLIENT is set, bash takes itself for a login's shell and reads ~/.bashrc, so every job would.
_DROPPED = (*SETTING_PREFIXES, "SSH_CLIENT", "SSH2_CLIENT", "SSH_CONNECTION")
_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 15.0
_PAUSE_WHEN_REFUSED = 60.0  # sites ban an address that keeps failing to log in


class Line:
    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self.settings = settings
        self.home: str | None = None  # the user's, on the login node; known from the first connection on
        self._environ = environ
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._failure: InfraError | None = None
        self._pause = self._try_again_at = 0.0

    async def connect(self) -> Connection:
        async with self._connecting:
            if self._connection and self._connection.usable:
                return self._connection
            if self._failure and clock() < self._try_again_at:
                raise self._failure.with_traceback(None)
            await self.close()
            try:
                connection = await self._log_in()
            except InfraError as error:
                self._pause = min(self._pause * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
                pause = _PAUSE_WHEN_REFUSED if isinstance(error, RefusedError) else self._pause
                self._failure, self._try_again_at = error, clock() + pause
                raise
            self._connection, self._failure, self._pause = connection, None, 0.0
            return connection

    async def _log_in(self) -> Connection:
        log.debug("connecting to %s", self.settings.host)
        connection = await Connection.open(self.settings, self._environ)
        try:
            self.home = await connection.call("greet", {"dropped": _DROPPED, "kept": KEPT_SETTINGS}, TIMEOUT)
        except BaseException:
            await connection.close()
            raise
        return connection

    async def call(self, name: str, patience: float = TIMEOUT, /, **arguments: Any) -> Any:
        """For a function of the deputy's that is safe to repeat, as it is if the connection drops."""
        connection = await self.connect()
        try:
            return await connection.call(name, arguments, patience)
        except CutOffError as error:
            log.info("%s; connecting again", error)
        return await (await self.connect()).call(name, arguments, patience)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()
