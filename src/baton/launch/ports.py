"""Secures a service's ports as its flags say, and warns of one that is left open."""

import argparse
import asyncio
import logging
import os
import ssl

from baton.cli.settings import config_from
from baton.core.errors import Code, RequestError, StartupError
from baton.rpc.addresses import is_loopback
from baton.rpc.api import Api
from baton.rpc.cluster import Cluster
from baton.rpc.config import OPEN_WARNING, ClusterConfig, PortConfig
from baton.rpc.server import Server
from baton.rpc.tls import Certificates, Tls

log = logging.getLogger(__name__)

_SECRET_VARIABLES = ("BATON_CLUSTER_SECRET", "BATON_CLUSTER_SECRET_FILE")
_ASK_AGAIN_S = 5


def public_certificates(args: argparse.Namespace) -> Certificates | None:
    config = config_from(PortConfig, args)
    tls = Tls(config.ssl_ca_certs, config.ssl_certfile, config.ssl_keyfile)
    if tls == Tls() and not config.ssl_cert_reqs:
        return None
    if not tls.certfile:
        raise StartupError("TLS needs --ssl-certfile")
    if config.ssl_cert_reqs and not tls.ca_certs:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients' certificates against")
    if tls.ca_certs and config.ssl_cert_reqs != ssl.CERT_REQUIRED:
        log.warning("clients need no certificate, in spite of --ssl-ca-certs; --ssl-cert-reqs 2 demands one")
    return Certificates(tls, "--ssl-", ssl.VerifyMode(config.ssl_cert_reqs))


def worker_server(args: argparse.Namespace, host: str, port: int) -> Server:
    cluster = Cluster(config_from(ClusterConfig, args))
    if cluster.is_open and (empty := [name for name in _SECRET_VARIABLES if name in os.environ]):
        raise StartupError(f"{empty[0]} is empty; fill it in, or unset it to serve anyone")  # it failed to arrive
    if cluster.is_open and not is_loopback(host):
        log.warning(
            OPEN_WARNING, host, "use this worker and read its KV; set BATON_CLUSTER_SECRET or --cluster-certfile"
        )
    return Server(host, port, cluster.certificates, cluster=cluster)


async def warn_if_open(args: argparse.Namespace, api: Api) -> None:
    """A gateway can tell only by calling its router without a key, so this waits for one that answers."""
    while not is_loopback(args.host) and args.ssl_cert_reqs != ssl.CERT_REQUIRED:
        try:
            await api.caller()
        except RequestError as error:
            if error.code is not Code.UNAVAILABLE:
                return
            await asyncio.sleep(_ASK_AGAIN_S)
        else:
            log.warning(OPEN_WARNING, args.host, "use the model; give the router --api-key or --keys-file")
            return
