"""Holds a router's API keys, its tenants' quotas and its audit log."""

import asyncio
import logging
import ssl

from baton.router.access.audit import AuditLog
from baton.router.access.limit_store import LimitStore
from baton.router.access.quotas import Quotas
from baton.router.config import AccessConfig
from baton.rpc.addresses import is_loopback
from baton.rpc.config import OPEN_WARNING
from baton.rpc.key_store import KeyStore

log = logging.getLogger(__name__)


class AccessControl:
    def __init__(self, config: AccessConfig) -> None:
        self.keys = KeyStore(config)
        self.quotas = Quotas(LimitStore(config.limits_storage))
        self.audit = AuditLog(config.audit_log) if config.audit_log else None
        requires_certificates = config.ssl_cert_reqs == ssl.CERT_REQUIRED
        if self.is_open and not requires_certificates and not is_loopback(config.host):
            risk = "use and administer this server; set --api-key or --keys-file"
            log.warning(OPEN_WARNING, config.host, risk)

    @property
    def is_open(self) -> bool:
        """Whether a caller needs no key."""
        return self.keys.is_open

    async def run(self) -> None:
        """Reloads the keys and renews the leases on tenants' concurrent requests, until it is cancelled."""
        try:
            await asyncio.gather(self.keys.watch(), self.quotas.run())
        finally:
            if self.audit:
                self.audit.close()
