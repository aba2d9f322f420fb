"""HOST:PORT as text. Imports nothing heavy."""

import ipaddress


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_port(address: str) -> tuple[str, int | None]:
    """An IPv6 host keeps its brackets."""
    host, colon, port = address.rpartition(":")
    return (host, int(port)) if colon and port.isdecimal() and len(port) < 20 else (address, None)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
