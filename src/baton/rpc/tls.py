"""Loads TLS certificates and follows their renewal. It checks them, since gRPC would not say what is wrong."""

import contextlib
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import grpc

from baton.core.errors import StartupError
from baton.rpc.file_watcher import FileWatcher, WatchedFile


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca_certs` a client trusts the public authorities. The key may be in the `certfile`."""

    ca_certs: Path | str | None = None
    certfile: Path | str | None = None
    keyfile: Path | str | None = None


@dataclass(frozen=True)
class _Credentials:
    chain: bytes
    key: bytes = field(repr=False)
    authorities: bytes
    context: ssl.SSLContext  # for the server's side


class Certificates:
    """The current contents of a set of TLS files, as credentials for channels and servers.

    `prefix` begins the flags' names in errors, such as "--ssl-". `verify` is what a server asks of its clients.
    """

    def __init__(self, tls: Tls, prefix: str = "", verify: ssl.VerifyMode = ssl.CERT_NONE) -> None:
        self.tls = tls
        self._prefix = prefix
        self._verify = verify
        if tls.keyfile and not tls.certfile:
            raise StartupError(f"{prefix}keyfile needs {prefix}certfile")
        files = [
            WatchedFile(f"{prefix}certfile", tls.certfile),
            WatchedFile(f"{prefix}keyfile", tls.keyfile),
            WatchedFile(f"{prefix}ca-certs", tls.ca_certs),
        ]
        subject = f"the {prefix}* certificates" if prefix else "the certificates"
        self._files = FileWatcher(subject, files, self._load)

    def for_channel(self) -> grpc.ChannelCredentials:
        """A channel keeps the credentials that it was opened with, so a renewal reaches only new channels."""
        loaded = self._files.current()
        return grpc.ssl_channel_credentials(loaded.authorities or None, loaded.key or None, loaded.chain or None)

    def for_grpc_server(self) -> grpc.ServerCredentials:
        served = self._files.current()

        def configuration() -> Any:
            return grpc.ssl_server_certificate_configuration([(served.key, served.chain)], served.authorities or None)

        def renewed() -> Any:
            nonlocal served
            current = self._files.current()
            if current is served:
                return None
            served = current
            return configuration()

        return grpc.dynamic_ssl_server_credentials(configuration(), renewed, self._verify is ssl.CERT_REQUIRED)

    def for_http_server(self) -> ssl.SSLContext:
        def renew(connection: Any, _name: str | None, _context: Any) -> None:
            connection.context = self._files.current().context

        context = self._files.current().context
        context.sni_callback = renew  # called in every handshake, whether or not the client names a host
        return context

    def check_handshake_with_self(self) -> str:
        """Checks that a peer with the same files would be accepted both ways. Returns a name in the certificate."""
        client_context = self._load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        client_context.check_hostname = False
        to_server = ssl.MemoryBIO()
        to_client = ssl.MemoryBIO()
        client = client_context.wrap_bio(to_client, to_server)
        server = self._files.current().context.wrap_bio(to_server, to_client, server_side=True)
        try:
            for end in (client, server) * 3:  # enough round trips for any version of TLS
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
        except ssl.SSLError as error:
            raise StartupError(
                f"{self._prefix}certfile {self.tls.certfile} must be valid for servers and for clients under "
                f"{self._prefix}ca-certs: {getattr(error, 'verify_message', None) or error.reason}"
            ) from error
        certificate: Any = client.getpeercert()
        for kind, name in certificate.get("subjectAltName", ()):
            if kind in ("DNS", "IP Address"):
                is_ipv6 = ":" in name
                return f"[{name}]" if is_ipv6 else str(name).replace("*", "any")
        return ""

    def _load(self, chain: bytes, key: bytes, authorities: bytes) -> _Credentials:
        context = self._load_into(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        context.verify_mode = self._verify
        return _Credentials(chain, key or chain, authorities, context)

    def _load_into(self, context: ssl.SSLContext) -> ssl.SSLContext:
        tls = self.tls
        prefix = self._prefix
        key = f"{prefix}keyfile {tls.keyfile}" if tls.keyfile else f"{prefix}certfile {tls.certfile}"

        def password() -> NoReturn:
            raise StartupError(f"{key} is encrypted, and gRPC takes only a key that is not")

        if tls.ca_certs:
            _trust(context, f"{prefix}ca-certs", tls.ca_certs)
        if tls.certfile:
            _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), f"{prefix}certfile", tls.certfile)
            try:
                context.load_cert_chain(tls.certfile, tls.keyfile, password)
            except OSError as error:
                reason = (getattr(error, "reason", None) or "").lower().replace("_", " ")
                if "mismatch" in reason or "no certificate assigned" in reason:
                    raise StartupError(f"{key} is not the key of {tls.certfile}") from error
                message = f"{key} holds no usable private key in PEM"
                if reason:
                    message += f": {reason}"
                elif not tls.keyfile:
                    message += f"; give {prefix}keyfile"
                raise StartupError(message) from error
        return context


def _trust(context: ssl.SSLContext, name: str, file: Path | str) -> None:
    try:
        context.load_verify_locations(file)
    except OSError as error:
        raise StartupError(f"{name} {file} holds no certificate in PEM") from error
