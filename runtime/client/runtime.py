"""A worker's membership of a job, from `init()` to `shutdown()`."""

import ctypes
import ipaddress
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from shoal.runtime import _core
from shoal.runtime.base import foreign
from shoal.runtime.base.errors import PeerLost
from shoal.runtime.base.ranks import Position, RankTable
from shoal.runtime.base.settings import Settings
from shoal.runtime.base.threads import start_thread
from shoal.runtime.client import stacks
from shoal.runtime.client.attach import Attachment
from shoal.runtime.engines.gloo_sockets import GlooSockets
from shoal.runtime.engines.in_place import InPlaceEngine
from shoal.runtime.protocol import control, requests
from shoal.runtime.protocol.inspection import Share, Stack, WantStack
from shoal.runtime.transport.beacon import local_addresses
from shoal.runtime.transport.link import DaemonLink

if TYPE_CHECKING:
    import torch

    from shoal.runtime.engines.engine import Engine
    from shoal.runtime.engines.gloo import GlooEngine
    from shoal.runtime.engines.ledger import Ledger
    from shoal.runtime.engines.worker import WorkerEngines


class Runtime:
    """Joining waits for every rank. With no launcher, the job is this process alone."""

    def __init__(self, settings: Settings, on_urgency: Callable[[], None]) -> None:
        """`on_urgency` is called on a thread, when the node is about to go."""
        self._on_urgency = on_urgency
        self.settings = settings
        self._link = DaemonLink.from_environment()
        self._attachment = None
        self._engines: WorkerEngines | None = None
        self._in_place: InPlaceEngine | None = None
        self._engines_lock = threading.Lock()
        job = None if self._link else foreign.detect(os.environ)
        if job and job.size > 1:
            self._attachment = Attachment(job, self.settings)
            self.settings = self._attachment.settings
            self._link = DaemonLink(self._attachment.daemon_address, job.rank)
        if self._link:
            self.generation, (descriptor, *self._doorbells) = _join(self._link)
        else:
            self.generation = control.Generation(1, RankTable.filling([1]))
            descriptor = _core.create_segment([0], 1, 1, self.settings.fusion_bytes, 0)
            self._doorbells = []
        rank = self.generation.rank
        place = self.generation.table.position(rank)
        self.place_in_node = place.local_rank, place.local_size
        self.daemon_address = self._link.address if self._link else None
        self.is_asked_to_regroup = self.is_urged = self._is_leaving = False
        try:
            self.queue = _core.Queue(descriptor, place.local_rank, *(self._doorbells or [-1, -1]))
        finally:
            os.close(descriptor)
        self.machines = self._machines()
        self.position = self.machines.position(rank)
        if requests.ELASTIC_VARIABLE in os.environ:
            slot = expected_position().local_rank  # It picks the GPU, so it never changes.
            self.position = msgspec.structs.replace(self.position, local_rank=slot)
        if self._link:
            self._watcher = start_thread(self._watch_daemon)
        # The device types whose tensors an engine in each worker moves.
        self.engine_devices = self._choose_engines(is_mpi=bool(job and job.is_mpi))
        # Loading torch for this alone would cost more than it gains.
        spans_nodes = len(self.generation.table.nodes) > 1
        if spans_nodes and self.settings.engine in (None, "gloo") and "torch" in sys.modules:
            self._in_place = self._start_in_place_engine()

    def engines(self) -> "WorkerEngines":
        with self._engines_lock:
            if self._engines is None:
                from shoal.runtime.engines.worker import WorkerEngines

                self._engines = WorkerEngines(
                    self.queue,
                    self.position.rank,
                    self.place_in_node[0],
                    len(self.generation.table.nodes) == 1,
                    self.settings,
                    self._open_engine,
                )
            return self._engines

    @property
    def ledger(self) -> "Ledger | None":
        """None until this generation has used a GPU's engine."""
        return self._engines.ledger if self._engines else None

    @property
    def engine_failure(self) -> Exception | None:
        return self._engines.failure if self._engines else None

    def report_share(self, fraction: float) -> None:
        if self._link:
            self._link.tell(Share(fraction))

    def leave(self) -> None:
        """Discards what is in flight. Collectives that need this rank then fail on the others."""
        self._is_leaving = True
        self.queue.leave()
        if self._in_place:
            self._in_place.close()
            self._in_place = None
        if self._link:
            self._link.hang_up()
            self._watcher.join()
        if self._engines:
            self._engines.close()
            self._engines = None
        self._close_descriptors()
        if self._attachment:
            self._attachment.wait_for_daemon()

    def disown(self) -> None:
        """Call this in a forked child, which has neither the queue's memory nor its threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # So that it is never destroyed.
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        if self._link:
            self._link.close()
        while self._doorbells:
            os.close(self._doorbells.pop())

    def _machines(self) -> RankTable:
        table = self._attachment.machines if self._attachment else self.generation.table
        per_machine = self.settings.ranks_per_machine
        if per_machine and table.size % per_machine == 0:
            return RankTable.filling([per_machine] * (table.size // per_machine))
        if per_machine:
            message = f"NODES_PER_MACHINE is ignored: {per_machine} does not divide {table.size}"
            warnings.warn(message, stacklevel=4)
        return table

    def _choose_engines(self, is_mpi: bool) -> frozenset[str]:
        if self.position.size == 1:
            return frozenset()
        if self.settings.engine == "mpi":
            if not is_mpi:
                self.leave()
                raise ValueError("the MPI engine needs a job that mpirun started: use launch --mpi")
            from shoal.runtime.engines import mpi_world

            self._communicator = mpi_world.duplicate()
        on_host = {"cpu"} if self.settings.engine in ("mpi", "gloo-workers") else set()
        return frozenset(on_host if self.settings.gpu_through_host else on_host | {"cuda"})

    def _open_engine(self, device: "torch.device") -> "Engine":
        from shoal.runtime.engines.store import DaemonStore

        assert self._link
        rank, size = self.position.rank, self.position.size
        key_values, address = (self._link.address, self.generation.number), self.generation.address
        if device.type == "cuda":
            from shoal.runtime.engines.nccl import NcclEngine

            # NCCL picks its interface once in a process (`bootstrapNetInit`), and an elastic job
            # may later span machines. Left to itself, it takes loopback only if there is no other.
            interface, is_elastic = (
                local_addresses().get(address),
                requests.ELASTIC_VARIABLE in os.environ,
            )
            if interface and not (is_elastic and ipaddress.ip_address(address).is_loopback):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
            return NcclEngine(DaemonStore(*key_values, "nccl/"), rank, size)
        if self.settings.engine == "mpi":
            from shoal.runtime.engines.mpi import MpiEngine

            return MpiEngine(self._communicator)
        return self._open_gloo(GlooSockets())

    def _open_gloo(self, sockets: GlooSockets) -> "GlooEngine":
        from shoal.runtime.engines.gloo import GlooEngine
        from shoal.runtime.engines.store import DaemonStore

        assert self._link
        generation = self.generation
        store = DaemonStore(self._link.address, generation.number, "workers/")
        return GlooEngine(
            store, generation.rank, generation.table.size, generation.address, sockets
        )

    def _start_in_place_engine(self) -> InPlaceEngine:
        link, number, table = self._link, self.generation.number, self.generation.table
        sockets = GlooSockets(self.settings if requests.ELASTIC_VARIABLE in os.environ else None)
        assert link

        def report(error: Exception, has_stopped: bool) -> None:
            reason = f"{type(error).__name__}: {error}"
            link.tell(requests.EngineFailed(sockets.lost_members(), reason, has_stopped, number))

        return InPlaceEngine(
            self.queue,
            table,
            self.place_in_node[0],
            sockets,
            lambda: self._open_gloo(sockets),
            report,
        )

    def _watch_daemon(self) -> None:
        assert self._link
        for message in self._link.listen():
            if isinstance(message, WantStack):
                self._link.tell(Stack(stacks.describe(message.with_other_threads)))
            else:
                self.is_asked_to_regroup = True
                if message == control.Regroup(is_urgent=True):
                    self.is_urged = True
                    self._on_urgency()
        if not self._is_leaving:
            self.queue.segment.abort(_core.AbortCause.DAEMON_LOST)
            self.queue.segment.break_off()


def expected_position() -> Position:
    """Of an elastic job's worker before it has joined."""
    size, slot, slots = (
        int(os.environ[f"HOROVOD_{n}"]) for n in ("SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    return Position(size - 1, size, slot, slots, 0, 1, 0, 1)


def _join(link: DaemonLink) -> tuple[control.Generation, list[int]]:
    try:
        reply, descriptors = link.ask(control.RegisterWorker(link.rank, stacks.dump_file()))
        if isinstance(reply, control.Refusal):
            raise PeerLost(reply.reason)
        if isinstance(reply, control.Dismissal):
            raise SystemExit(reply.status)
    except BaseException:
        link.close()
        raise
    assert isinstance(reply, control.Generation)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return reply, descriptors
