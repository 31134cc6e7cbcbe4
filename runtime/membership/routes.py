"""Picks the address by which each node is known to the others."""

from collections.abc import Sequence

from shoal.runtime.protocol.control import Contact


class NoRouteError(Exception):
    pass


def choose_addresses(
    hosts: Sequence[str], contacts: Sequence[Contact], reach: Sequence[Sequence[Sequence[str]]]
) -> list[str]:
    """`reach[a][b]` holds the addresses at which node a reached node b."""
    if len(hosts) == 1:
        return ["127.0.0.1"]
    addresses = []
    for node, contact in enumerate(contacts):
        shared = contact.addresses
        for peer in range(len(hosts)):
            if peer == node:
                continue
            tried, shared = shared, [address for address in shared if address in reach[peer][node]]
            if not shared:
                raise NoRouteError(
                    f"{hosts[peer]} cannot reach {hosts[node]} at {' or '.join(tried)}; check the "
                    "firewall, and any choice of network interface"
                )
        addresses.append(shared[0])
    return addresses
