"""The addresses and sockets by which ranks reach each other."""

import ipaddress
import resource
import socket
from contextlib import suppress

_BACKLOG = 65535  # every rank may connect at once


def is_loopback(host: str) -> bool:
    """Whether `host` resolves to an address that other hosts cannot use."""
    try:
        *_, address = socket.getaddrinfo(host, None)[0]
    except OSError:
        return False
    return str(address[0]).startswith(("127.", "::1"))


def listen(address: str, port: int) -> socket.socket:
    """A socket that other ranks can reach at `address`. Port 0 takes a free one."""
    with suppress(ValueError):  # a name
        literal = ipaddress.ip_address("127.0.0.1" if address == "localhost" else address)
        if literal.is_loopback:
            family = socket.AF_INET if literal.version == 4 else socket.AF_INET6
            return socket.create_server((str(literal), port), family=family, backlog=_BACKLOG)
    # On every interface: a host's own name often resolves to loopback there, and to its real
    # address elsewhere.
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
        )
    return socket.create_server(("", port), backlog=_BACKLOG)


def raise_open_files_limit() -> None:
    """Raise this process's soft limit on open files to the hard one.

    The store, each Gloo group and the watchdog hold a socket for every peer, and the usual soft
    limit is 1,024. NCCL raises it too, but only with its first communicator.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit, which is infinite
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
