"""The client's calls about tokens, tenants, and what has happened."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from datetime import datetime

from ._connection import Connection
from ._proto import admin_pb2 as pb
from ._proto import monitor_pb2
from ._wire import Seconds, convert, duration, new_id, timestamp
from .errors import InvalidRequestError
from .types import AuditRecord, Erasure, Identity, Quota, Recovery, SandboxEvent, Tenant, TenantUsage, Token


class Admin:
    _connection: Connection

    async def who_am_i(self) -> Token:
        """Describes this client's own token."""
        return (await self.identify()).token

    async def identify(self) -> Identity:
        """Works like `who_am_i`, and also describes the tenant that this client acts in."""
        return convert(Identity, await self._connection.call("WhoAmI", pb.WhoAmIRequest()))

    async def create_token(
        self,
        *,
        tenant: str = "",
        key: str | None = None,
        template: str = "",
        admin: bool = False,
        name: str = "",
        expires_after: Seconds | None = None,
    ) -> tuple[Token, str]:
        """Makes a token, and returns it with its secret. With `key`, it reaches that key's sandbox alone."""
        if admin and key is not None:
            raise InvalidRequestError("a token is an admin's or a key's, not both; leave one out")
        if admin:
            role = pb.ROLE_ADMIN
        elif key is None:
            role = pb.ROLE_TENANT
        else:
            role = pb.ROLE_KEY
        request = pb.CreateTokenRequest(
            tenant=tenant,
            role=role,
            key=key,
            template=template,
            name=name,
            expires_after=duration(expires_after),
        )
        reply = await self._connection.call("CreateToken", request)
        return convert(Token, reply.token), reply.secret

    async def tokens(self, tenant: str = "") -> list[Token]:
        """Returns the tokens that this client may manage."""
        pages = self._connection.pages("ListTokens", pb.ListTokensRequest(tenant=tenant), "tokens")
        return [convert(Token, token) async for token in pages]

    async def expire_token(self, id: str, after: Seconds = 0) -> Token:
        """Makes a token expire `after` from now, unless it would expire sooner."""
        request = pb.ExpireTokenRequest(token_id=id, after=duration(after))
        return convert(Token, (await self._connection.call("ExpireToken", request)).token)

    async def revoke_token(self, id: str) -> Token:
        """Revokes a token now, which also ends its open calls."""
        reply = await self._connection.call("RevokeToken", pb.RevokeTokenRequest(token_id=id))
        return convert(Token, reply.token)

    async def set_quota(
        self,
        tenant: str,
        quota: Quota | None = None,
        *,
        unlimited: Iterable[str] = (),
        reset: Iterable[str] = (),
    ) -> Tenant:
        """Sets the limits that `quota` has.

        The limits named in `unlimited` are lifted, and those in `reset` follow the service's config again.
        """
        request = pb.SetQuotaRequest(
            tenant=tenant, quota=vars(quota or Quota()), unlimited=unlimited, reset=reset
        )
        return convert(Tenant, (await self._connection.call("SetQuota", request)).tenant)

    async def tenants(self) -> list[Tenant]:
        """Returns every tenant."""
        pages = self._connection.pages("ListTenants", pb.ListTenantsRequest(), "tenants")
        return [convert(Tenant, tenant) async for tenant in pages]

    async def delete_tenant(self, name: str, *, force: bool = False) -> None:
        """Removes a tenant, and erases its data in this service and in every agent service.

        A tenant that has sandboxes is removed only with `force`, which destroys them.
        """
        await self._connection.call("DeleteTenant", pb.DeleteTenantRequest(tenant=name, force=force))

    async def erase_user(self, key: str) -> None:
        """Erases the key's sandbox, snapshots, secrets and tokens, and its user's threads and memory."""
        await self._connection.call("EraseUser", pb.EraseUserRequest(key=key, request_id=new_id()))

    async def erasures(self, after: int = 0) -> list[Erasure]:
        """Returns the tenants and users that were erased after the erasure with this sequence number, oldest first."""
        found: list[Erasure] = []
        request = pb.ListErasuresRequest(page_size=1000, after=after)
        while page := (await self._connection.call("ListErasures", request)).erasures:
            found.extend(convert(Erasure, erasure) for erasure in page)
            request.after = found[-1].sequence
        return found

    async def recover(self, *, dry_run: bool = False) -> Recovery:
        """Gives workspaces and snapshots that the service's database does not know back to their owners."""
        return convert(Recovery, await self._connection.call("Recover", pb.RecoverRequest(dry_run=dry_run)))

    async def audit(
        self,
        *,
        key: str = "",
        action: str = "",
        token_id: str = "",
        contains: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
        all_tenants: bool = False,
    ) -> AsyncGenerator[AuditRecord, None]:
        """Yields the audit records that match every argument, newest first."""
        request = monitor_pb2.ListAuditRequest(
            key=key,
            action=action,
            token_id=token_id,
            contains=contains,
            since=timestamp(since),
            until=timestamp(until),
            all_tenants=all_tenants,
        )
        async with aclosing(self._connection.pages("ListAudit", request, "records")) as records:
            async for record in records:
                yield convert(AuditRecord, record)

    async def events(
        self, *, key: str = "", since: datetime | None = None, follow: bool = True, all_tenants: bool = False
    ) -> AsyncGenerator[SandboxEvent, None]:
        """Yields each change of a sandbox's state, from `since` or from when it is first iterated."""
        request = monitor_pb2.WatchEventsRequest(
            key=key, since=timestamp(since), stored_only=not follow, all_tenants=all_tenants
        )
        async with aclosing(self._connection.replies("WatchEvents", lambda: request)) as replies:
            async for reply in replies:
                request.cursor = reply.cursor
                for event in reply.events:
                    yield convert(SandboxEvent, event)

    async def usage(self) -> TenantUsage:
        """Returns what the tenant uses, beside its quota."""
        reply = await self._connection.call("GetTenantUsage", monitor_pb2.GetTenantUsageRequest())
        return convert(TenantUsage, reply)

    async def metrics(self) -> str:
        """Returns the service's metrics, in the OpenMetrics text format."""
        reply = await self._connection.call("GetMetrics", monitor_pb2.GetMetricsRequest())
        return str(reply.text)
