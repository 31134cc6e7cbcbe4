"""Sets up the daemons from inside the workers, when another launcher has started them."""

import contextlib
import importlib.util
import os
import secrets
import socket
import subprocess
from collections.abc import Callable
from typing import TypeVar

import msgspec

from shoal.runtime.base.errors import PeerLost
from shoal.runtime.base.foreign import ForeignJob
from shoal.runtime.base.machine import machine_id
from shoal.runtime.base.programs import module_command
from shoal.runtime.base.ranks import RankTable
from shoal.runtime.base.settings import Settings
from shoal.runtime.client.commits import end_as_unsaved
from shoal.runtime.membership.routes import NoRouteError, choose_addresses
from shoal.runtime.protocol import control
from shoal.runtime.protocol.wire import Decoder, Message, encode
from shoal.runtime.storage.store import UNSAVED

M = TypeVar("M", control.RegisterDaemon, control.Ready)

# A little more than the daemon may spend on its farewell.
_FAREWELL_WAIT = 35.0


class Attachment:
    """The first rank of each node starts its daemon. All ranks must make one together."""

    def __init__(self, job: ForeignJob, settings: Settings) -> None:
        self._allgather = _rendezvous(job, settings)
        self._daemon: subprocess.Popen[bytes] | None = None
        # Ranks can share a daemon only if they share a kernel and a network namespace.
        network = f"{machine_id()} {os.readlink('/proc/self/ns/net')}"
        place = msgspec.msgpack.encode((socket.gethostname(), network, job.node))
        if settings.state_dir:
            job_id = self._allgather(secrets.token_hex(8).encode())[0].decode()
            settings = msgspec.structs.replace(settings, job_id=job_id)
        places = self._allgather(place)
        ranks_at: dict[bytes, list[int]] = {each: [] for each in places}
        for rank, each in enumerate(places):
            ranks_at[each].append(rank)
        self.machines = RankTable(tuple(map(tuple, ranks_at.values())))
        self._table = table = self.machines.runs()
        hosts, networks, _ = zip(
            *(msgspec.msgpack.decode(places[ranks[0]]) for ranks in table.nodes), strict=True
        )
        node = table.node_of(job.rank)
        # On one node, shared memory is faster than any engine.
        if job.is_mpi and len(table.nodes) > 1 and settings.engine is None:
            settings = msgspec.structs.replace(settings, engine="mpi")
        self.settings = settings
        if job.rank == table.nodes[node][0]:
            self._daemon = subprocess.Popen(
                module_command("shoal.runtime.daemon", "--attached"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        loopback = len(set(networks)) == 1
        bootstrap = control.Bootstrap(node, len(hosts), settings, loopback, hosts[node])
        try:
            self.daemon_address = self._introduce_daemons(bootstrap, hosts)
        finally:
            self._close_pipes()

    def wait_for_daemon(self) -> None:
        """Launchers kill what outlives the workers, and other nodes may still need the daemon."""
        limit = _FAREWELL_WAIT + self.settings.grace_period
        limit += self.settings.elastic_timeout if self.settings.state_dir else 0
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._daemon and self._daemon.wait(limit) == UNSAVED:
                end_as_unsaved()

    def _introduce_daemons(self, bootstrap: control.Bootstrap, hosts: tuple[str, ...]) -> str:
        registered = self._ask_all(bootstrap, control.RegisterDaemon, hosts)
        contacts = [each.contact for each in registered if each.contact]
        ready = self._ask_all(control.Prepare(contacts), control.Ready, hosts)
        try:
            addresses = choose_addresses(hosts, contacts, [each.reach for each in ready])
        except NoRouteError as error:
            raise PeerLost(str(error)) from None
        self._tell(control.Start(self._table, addresses))
        return registered[bootstrap.node].workers_address

    def _ask_all(self, order: Message, kind: type[M], hosts: tuple[str, ...]) -> list[M]:
        """Gives each daemon an order, and returns all their replies."""
        self._tell(order)
        decoder, reply = Decoder[M](kind), b""
        while self._daemon and not reply:
            assert self._daemon.stdout
            if not (data := os.read(self._daemon.stdout.fileno(), 1 << 16)):
                break
            reply = b"".join(map(encode, decoder.feed(data)))
        everyone = self._allgather(reply)
        replies = [everyone[ranks[0]] for ranks in self._table.nodes]
        if not all(replies):
            raise PeerLost(f"the daemon on {hosts[replies.index(b'')]} failed to start")
        return [decoder.decode(each) for each in replies]

    def _tell(self, order: Message) -> None:
        if self._daemon and self._daemon.stdin:
            with contextlib.suppress(BrokenPipeError):  # The missing reply tells.
                self._daemon.stdin.write(encode(order))
                self._daemon.stdin.flush()

    def _close_pipes(self) -> None:
        for pipe in (self._daemon.stdin, self._daemon.stdout) if self._daemon else ():
            with contextlib.suppress(BrokenPipeError):
                assert pipe
                pipe.close()


def _rendezvous(job: ForeignJob, settings: Settings) -> Callable[[bytes], list[bytes]]:
    if job.is_mpi and importlib.util.find_spec("mpi4py"):
        from shoal.runtime.engines.mpi_world import allgather

        return allgather
    if job.store is None:
        raise PeerLost("under mpirun, a job on several machines needs mpi4py: pip install mpi4py")
    from shoal.runtime.engines.rendezvous import StoreRendezvous

    return StoreRendezvous(job, settings).allgather
