"""A client's settings, and their defaults from the environment."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from . import _local
from .errors import ConfigError

StrPath = str | os.PathLike[str]

_DEFAULT_URL = "http://127.0.0.1:7420"
_TLS_VARIABLES = ("BERTH_CA_FILE", "BERTH_CLIENT_CERT_FILE", "BERTH_CLIENT_KEY_FILE")
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


@dataclass(frozen=True)
class Settings:
    url: str
    target: str
    credentials: grpc.ChannelCredentials | None
    headers: tuple[tuple[str, str], ...] = field(repr=False)
    traceparent: Callable[[], str | None] | None
    retry_for: float

    def metadata(self) -> tuple[tuple[str, str], ...]:
        parent = self.traceparent and self.traceparent()
        return (*self.headers, ("traceparent", parent)) if parent else self.headers


def resolve(
    url: str | None,
    token: str | None,
    tenant: str | None,
    tls_files: tuple[StrPath | None, StrPath | None, StrPath | None],
    traceparent: Callable[[], str | None] | None,
    retry_for: float,
    local_url: str | None = None,
) -> Settings:
    """Fills in the defaults. A client of the agent service passes that service's usual URL as `local_url`."""
    url = url or (None if local_url else os.environ.get("BERTH_URL"))
    token = token or os.environ.get("BERTH_TOKEN") or _read(None, "BERTH_TOKEN_FILE")
    is_local_sandbox_service = not url and not local_url
    if is_local_sandbox_service and (binary := _local.bundled_binary()):
        tls_variables = {name: os.fspath(path) for name, path in zip(_TLS_VARIABLES, tls_files) if path}
        _local.ensure_service(binary, tls_variables)
    if not url and (local := _local_service()):
        sandbox_service_url, local_token = local
        url = local_url or sandbox_service_url
        token = token or local_token
    if not token:
        raise ConfigError(
            "no token was given; set BERTH_URL and BERTH_TOKEN, or start a local service with `berth serve`"
        )
    url = (url or local_url or _DEFAULT_URL).strip()
    headers = {
        "authorization": f"Bearer {token.strip()}",
        "berth-tenant": tenant or os.environ.get("BERTH_TENANT"),
    }
    if not all(value.isascii() and value.isprintable() for value in headers.values() if value):
        raise ConfigError(
            "the token or the tenant's name holds characters that it cannot have; copy it again"
        )
    if traceparent is None and (inherited := os.environ.get("TRACEPARENT")):
        traceparent = inherited.strip
    target, is_tls = _target(url)
    pairs = tuple((name, value) for name, value in headers.items() if value)
    return Settings(url, target, _credentials(*tls_files) if is_tls else None, pairs, traceparent, retry_for)


def _target(url: str) -> tuple[str, bool]:
    try:
        parts = urlsplit(url)
        default_port = {"http": 80, "https": 443}[parts.scheme]
        if parts.hostname:
            return parts.netloc if parts.port else f"{parts.netloc}:{default_port}", parts.scheme == "https"
    except (ValueError, KeyError):
        pass
    raise ConfigError(f"{url!r} is not a service address; write it as {_DEFAULT_URL}")


def _credentials(
    ca_file: StrPath | None, cert_file: StrPath | None, key_file: StrPath | None
) -> grpc.ChannelCredentials:
    cert = _read(cert_file, "BERTH_CLIENT_CERT_FILE")
    key = _read(key_file, "BERTH_CLIENT_KEY_FILE")
    if bool(cert) != bool(key):
        raise ConfigError("a client certificate needs its key; give both files")
    authorities = _read(ca_file, "BERTH_CA_FILE") or _system_authorities()
    return grpc.ssl_channel_credentials(*(pem.encode() if pem else None for pem in (authorities, key, cert)))


def _system_authorities() -> str | None:
    """Returns the CAs that the `berth` command trusts. Left to itself, gRPC would use a list of its own."""
    paths = ssl.get_default_verify_paths()
    files = [paths.cafile, os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")]
    if paths.capath:
        files += [str(file) for file in Path(paths.capath).iterdir()]
    certificates: dict[str, None] = {}
    for file in filter(None, files):
        with suppress(OSError):
            certificates |= dict.fromkeys(_CERTIFICATE.findall(Path(file).read_text("ascii", "ignore")))
    return "\n".join(certificates) or None


def _read(path: StrPath | None, variable: str) -> str | None:
    path = path or os.environ.get(variable)
    try:
        return Path(path).read_text(encoding="utf-8-sig") if path else None
    except (OSError, UnicodeError) as cause:
        raise ConfigError(f"cannot read {path}: {cause}; check the argument, or {variable}") from None


def _local_service() -> tuple[str, str] | None:
    """Returns the address and token of the service that the `berth` command would use."""
    shared = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    folder = Path(os.environ.get("BERTH_DATA_DIR") or Path(shared, "berth"))
    try:
        return (folder / "url").read_text(), (folder / "token").read_text(encoding="utf-8-sig")
    except OSError:
        return None
