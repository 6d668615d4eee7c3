"""The address under which other machines reach this one."""

import ipaddress
import os
import socket
from contextlib import suppress

from instep.strategies import system

INTERFACE = "GLOO_SOCKET_IFNAME"
_LOOPBACK = "127.0.0.1"


def is_loopback(address: str) -> bool:
    """Whether only this machine can reach `address`."""
    return ipaddress.ip_address(address).is_loopback


def own_address() -> str:
    """The address at which gloo listens: on the GLOO_SOCKET_IFNAME interface, or else where the host name resolves."""
    if (chosen := system.interfaces().get(os.environ.get(INTERFACE, "").partition(",")[0])) is not None:
        return chosen
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)  # the name may lead to an address that the machine lacks, as behind NAT
                return str(address[0])
    return _LOOPBACK


def address_towards(host: str) -> str:
    """This machine's address on its route to `host`. Nothing is sent."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))
            return str(probe.getsockname()[0])
    except OSError:
        return _LOOPBACK


def listen_at(address: str) -> None:
    """Have gloo listen on the interface that has `address`."""
    for name, own in system.interfaces().items():
        if own == address:
            os.environ[INTERFACE] = name
