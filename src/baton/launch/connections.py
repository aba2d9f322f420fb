"""Secures the connection to a --router. Clients use it too, so it needs none of a service's extras."""

from baton.launch.settings import RouterConnection
from baton.rpc.tls import Certificates, Tls


def router_certificates(connection: RouterConnection) -> Certificates | None:
    tls = Tls(connection.router_ca_certs, connection.router_certfile, connection.router_keyfile)
    return Certificates(tls, "--router-") if connection.router_tls or tls != Tls() else None
