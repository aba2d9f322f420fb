"""How routers and workers authenticate each other: by a shared secret, by mutual TLS, or by both."""

import hmac
import re
import ssl
from collections.abc import Sequence
from typing import Any

import grpc

from baton.core.errors import Code, RequestError, StartupError
from baton.rpc.channels import Options, open_channel
from baton.rpc.config import ClusterConfig
from baton.rpc.file_watcher import FileWatcher, WatchedFile
from baton.rpc.headers import Pairs
from baton.rpc.tls import Certificates, Tls

SECRET_HEADER = "x-baton-cluster-secret"

_MAX_SECRET_BYTES = 512
_NEVER_IDLE = [("grpc.client_idle_timeout_ms", 2**31 - 1)]


class Cluster:
    """A process's credentials for internal calls. It opens channels with them, and checks incoming calls."""

    def __init__(self, config: ClusterConfig) -> None:
        if config.cluster_secret and config.cluster_secret_file:
            raise StartupError("give --cluster-secret or --cluster-secret-file, not both")
        given = (config.cluster_secret or "").encode(errors="surrogateescape")
        file = WatchedFile("--cluster-secret-file", config.cluster_secret_file)
        self._secrets = FileWatcher("the cluster secrets", [file], lambda content: _split_secrets(content or given))
        self.certificates: Certificates | None = None
        self._own_name = ""
        tls = Tls(config.cluster_ca_certs, config.cluster_certfile, config.cluster_keyfile)
        if tls != Tls():
            if not (tls.ca_certs and tls.certfile):
                raise StartupError("mutual TLS needs both --cluster-certfile and --cluster-ca-certs")
            self.certificates = Certificates(tls, "--cluster-", ssl.CERT_REQUIRED)
            self._own_name = self.certificates.check_handshake_with_self()

    @property
    def is_open(self) -> bool:
        return not (self.certificates or self._secrets.current())

    def channel(self, address: str, authority: str = "", options: Options = ()) -> grpc.aio.Channel:
        """Calls on the channel must pass `metadata()`. An interceptor could add it, but would slow every message."""
        return open_channel(address, authority, self.certificates, options)

    def channel_to_rank(self, address: str) -> grpc.aio.Channel:
        """Opens a channel to another rank of this worker.

        With TLS it connects at once and never goes idle, since the certificate that it holds may have expired later.
        """
        channel = self.channel(address, self._own_name, _NEVER_IDLE)
        if self.certificates:
            channel.get_state(try_to_connect=True)
        return channel

    def metadata(self) -> tuple[tuple[str, str], ...]:
        secrets = self._secrets.current()
        return ((SECRET_HEADER, secrets[0].decode()),) if secrets else ()

    def check(self, metadata: Pairs) -> None:
        secrets = self._secrets.current()
        if not secrets:
            return
        shown: Any = dict(metadata).get(SECRET_HEADER, "")
        # Every secret is compared, so that the time taken does not reveal which one matched.
        matches = [hmac.compare_digest(shown.encode(errors="replace"), secret) for secret in secrets]
        if not any(matches):
            problem = "has another cluster secret than its caller" if shown else "wants a cluster secret, and got none"
            raise RequestError(Code.UNAUTHENTICATED, f"the worker {problem}", reason="CLUSTER_SECRET")


def _split_secrets(text: bytes) -> Sequence[bytes]:
    """There are several during a rotation: the first is sent, and any is accepted."""
    secrets = text.replace(b",", b" ").split()
    only_separators = text and not secrets
    all_printable = all(re.fullmatch(rb"[!-~]{1,%d}" % _MAX_SECRET_BYTES, secret) for secret in secrets)
    if only_separators or not all_printable:
        raise StartupError(
            f"a cluster secret must be 1 to {_MAX_SECRET_BYTES} characters of printable ASCII; "
            "make one with `openssl rand -hex 32`"
        )
    return secrets
