"""Joins and splits HOST:PORT addresses. The command line imports this, so it imports nothing heavy."""

import ipaddress


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_port(address: str) -> tuple[str, int | None]:
    """Returns the host, and the port if there is one. An IPv6 host keeps its brackets."""
    host, colon, port = address.rpartition(":")
    has_port = colon and port.isdecimal() and len(port) < 20  # int() refuses thousands of digits
    return (host, int(port)) if has_port else (address, None)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
