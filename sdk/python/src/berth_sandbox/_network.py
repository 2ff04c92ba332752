"""Allowed hosts, secrets, ports and preview URLs."""

from __future__ import annotations

from collections.abc import Iterable

from ._connection import Connection
from ._files import Files
from ._forward import PortForward
from ._proto import network_pb2 as pb
from ._wire import Seconds, allow_list, convert, duration
from .errors import InvalidRequestError
from .types import Preview, SandboxInfo, Secret


class Network(Files):
    """The network calls of a sandbox."""

    async def set_allow(self, hosts: Iterable[str] | None) -> SandboxInfo:
        """Narrows the hosts that it may reach, and cuts connections to others. None means the template's."""
        reply = await self._call("SetAllow", pb.SetAllowRequest, allow=allow_list(hosts))
        return convert(SandboxInfo, reply.sandbox)

    async def forward(self, port: int, *, local_port: int = 0, address: str = "127.0.0.1") -> PortForward:
        """Listens here, on any free port by default, and carries each connection to `port` in the sandbox."""
        return PortForward(self._connection.both()[0], self._ref, port, (address, local_port))

    async def preview(self, port: int, lifetime: Seconds | None = None) -> Preview:
        """Makes a URL at which anyone who has it reaches the web server on `port`, for an hour by default."""
        reply = await self._call(
            "CreatePreview", pb.CreatePreviewRequest, port=port, lifetime=duration(lifetime)
        )
        return convert(Preview, reply)

    async def revoke_previews(self, id: str = "") -> int:
        """Ends one preview URL, or all. Returns how many there were."""
        return int((await self._call("RevokePreviews", pb.RevokePreviewsRequest, id=id)).revoked)


def _scope(key: str | None) -> str:
    """Refuses an empty key, which on the wire would give the secret to the whole tenant."""
    if key == "":
        message = "the secret's key is empty; name one, or give none for the whole tenant"
        raise InvalidRequestError(message, "invalid_key")
    return key or ""


class Secrets:
    """The calls for a tenant's secrets."""

    _connection: Connection

    async def set_secret(
        self, name: str, value: str, *, host: str, header: str = "authorization", key: str | None = None
    ) -> Secret:
        """Gives the tenant's sandboxes, or one key's, a placeholder in the variable `name`.

        The service replaces it with `value` in that header of HTTPS requests to `host`.
        """
        secret = pb.Secret(name=name, key=_scope(key), host=host, header=header)
        reply = await self._connection.call("SetSecret", pb.SetSecretRequest(secret=secret, value=value))
        return convert(Secret, reply.secret)

    async def secrets(self) -> list[Secret]:
        """Returns the tenant's secrets, without their values."""
        pages = self._connection.pages("ListSecrets", pb.ListSecretsRequest(), "secrets")
        return [convert(Secret, secret) async for secret in pages]

    async def delete_secret(self, name: str, *, key: str | None = None) -> bool:
        """Removes a secret, and says whether there was one."""
        reply = await self._connection.call(
            "DeleteSecret", pb.DeleteSecretRequest(name=name, key=_scope(key))
        )
        return bool(reply.existed)
