"""Finds out which of a process's addresses really lead to it.

Names and interface names prove nothing: hosts resolve their own name to loopback, call one network
by different names, and share the address of a Docker bridge. So each process runs a beacon that
answers with a random token, and the others try all its addresses.
"""

import asyncio
import contextlib
import ipaddress
import secrets
import socket
from collections.abc import Sequence

import psutil

from shoal.runtime.base.machine import machine_id
from shoal.runtime.protocol.control import Contact

LOOPBACK = "127.0.0.1"
# Seconds to wait for any address, and then for the others. Longer only helps very slow links.
_FIRST_ANSWER = 6.0
_OTHER_ANSWERS = 0.3
_VIRTUAL_PREFIXES = ("docker", "br-", "virbr", "veth", "cni", "flannel", "tun", "tailscale")


def local_addresses(interfaces: Sequence[str] = ()) -> dict[str, str]:
    """The addresses of these interfaces or subnets, or of all, best first, with their names."""
    states = psutil.net_if_stats()
    found = []
    for name, entries in psutil.net_if_addrs().items():
        state = states.get(name)
        if state and "up" not in state.flags.split(","):
            continue
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6):
                continue
            address = ipaddress.ip_address(entry.address)
            chosen = [each == name or _is_in(address, each) for each in interfaces or [name]]
            if any(chosen) and (address.version == 4 or not address.is_link_local):
                rank = (
                    chosen.index(True),
                    address.is_loopback,
                    name.startswith(_VIRTUAL_PREFIXES),
                    -state.speed if state else 0,
                    address.version,
                )
                found.append((rank, entry.address, name))
    return {address: name for _, address, name in sorted(found)}


def _is_in(address: ipaddress.IPv4Address | ipaddress.IPv6Address, subnet: str) -> bool:
    try:
        return address in ipaddress.ip_network(subnet, strict=False)
    except ValueError:
        return False


async def open_beacon(
    port: int, public_key: bytes, loopback: bool, interfaces: Sequence[str] = ()
) -> tuple[Contact, asyncio.Server]:
    addresses = [LOOPBACK] if loopback else list(local_addresses(interfaces))
    if not addresses:
        present = ", ".join(psutil.net_if_addrs())
        raise OSError(f"no address on interface {', '.join(interfaces)}; this host has {present}")
    token = secrets.token_bytes(16)

    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(token)
        writer.close()

    if not loopback and socket.has_dualstack_ipv6():
        listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server((LOOPBACK if loopback else "", 0))
    server = await asyncio.start_server(answer, sock=listener, backlog=socket.SOMAXCONN)
    beacon_port = listener.getsockname()[1]
    return Contact(addresses, beacon_port, token, port, public_key, machine_id()), server


async def probe(contact: Contact) -> list[str]:
    """The contact's addresses that lead to it from here, in its order."""
    reached: set[str] = set()
    loop = asyncio.get_running_loop()

    async def attempt(address: str, limit: asyncio.Timeout) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            reader, writer = await asyncio.open_connection(address, contact.beacon_port)
            with contextlib.closing(writer):
                if await reader.readexactly(len(contact.token)) == contact.token:
                    if not reached and not limit.expired():
                        limit.reschedule(loop.time() + _OTHER_ANSWERS)
                    reached.add(address)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FIRST_ANSWER) as limit:
            await asyncio.gather(*(attempt(address, limit) for address in contact.addresses))
    return [address for address in contact.addresses if address in reached]
