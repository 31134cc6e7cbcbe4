"""One window: a tensor of this rank's, and what its neighbours have left for it."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from shoal._collectives import session, timeline
from shoal._collectives.framework import dtype_name
from shoal._collectives.p2p import Operand
from shoal._decentralized import topology
from shoal._decentralized.site import Site
from shoal._decentralized.transfer import Transfer
from shoal._decentralized.weights import Weights, read_weight, read_weights, require_pair
from shoal.runtime import _core
from shoal.runtime._core import Lock
from shoal.runtime.p2p.window_service import Action

_DTYPES = ("float", "bfloat", "complex", "int32", "int64")
# Starting one more waits for the oldest, so a slow peer holds this rank back.
_MOST_IN_FLIGHT = 16
# Smaller tensors are copied sooner than a thread wakes.
_BACKGROUND_BYTES = 128 << 10


def _spans(action: str) -> list[str]:
    return [f"ENQUEUE_WIN_{action}", f"WIN_{action}", f"MPI_WIN_{action}", "COMMUNICATE"]


class WindowOwner(Protocol):
    """An optimizer that keeps a window's tensor in step with a parameter."""

    def load(self, window: "Window") -> None: ...

    def store(self, window: "Window") -> None: ...


class Window:
    """It lasts through resizes, each of which gives it a new site."""

    def __init__(self, name: str, tensor: Any, zero_init: bool) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a window's name must be a string, not {type(name).__name__}")
        operand = Operand(tensor)
        if not (dtype := dtype_name(operand.data)).startswith(_DTYPES):
            raise ValueError(f"a window needs floating-point numbers, int32 or int64, not {dtype}")
        operand.finisher(in_place=True)  # Raises if the tensor cannot be written.
        self.name, self.tensor, self.zero_init = name, tensor, zero_init
        self.owner: WindowOwner | None = None
        # Whether it has been used with its associated p, as in push-sum.
        self.has_mass = False
        self.p = 1.0
        self.last_site: Site | None = None
        self._in_flight: deque[Transfer] = deque()

    @timeline.traced(lambda: ["WIN_CREATE"])
    def open(self) -> None:
        self.last_site = Site(self.name, Operand(self.tensor), self.zero_init)

    @property
    def site(self) -> Site:
        site = self.last_site
        if site is None or site.queue is not session.queue:
            session.queue.knows(0)  # Says why, if there is no queue.
            raise RuntimeError(f"window {self.name!r} is closed until elastic.run has resumed")
        return site

    def put_quickly(self, tensor: Any) -> bool:
        """The plainest put, in a third of the time. False if it takes `send`."""
        site = self.site
        while self._in_flight and self._in_flight[0].poll():
            self._in_flight.popleft()
        is_plain = not self._in_flight and not timeline.is_on and site.as_moved(tensor)
        if not is_plain or (outlets := site.outlets) is None:
            return False
        site.require_alive()
        for ledger, buffer in outlets:
            _core.mix(site.dtype, [tensor], (1.0,), buffer)
            ledger.count_version(site.rank)
        return True

    @timeline.traced(lambda _, adds, *__, **___: _spans("ACCUMULATE" if adds else "PUT"))
    def send(
        self,
        tensor: Any,
        adds: bool,
        self_weight: float | None,
        dst_weights: Any,
        is_guarded: bool,
        with_p: bool,
        blocking: bool,
    ) -> Transfer:
        site = self.site
        operand = site.as_moved(tensor) or Operand(tensor)
        data, weights = operand.data, site.destinations
        if tuple(data.shape) != site.shape or dtype_name(data) != site.dtype:
            raise ValueError(
                f"window {self.name!r} holds {site.dtype} of shape {site.shape}, "
                f"not {dtype_name(data)} of shape {tuple(data.shape)}"
            )
        if dst_weights is not None:
            weights = read_weights(dst_weights, "dst_weights", weights, "an out-neighbour")
        kept = 1.0 if self_weight is None else read_weight(self_weight, "self_weight")
        transfer = self._begin(site, weights, is_guarded and blocking)
        p = self.p if with_p else None

        def copy_to(peer: int) -> None:
            mailbox, weight = site.mailbox(peer), weights[peer]
            mailbox.write(mailbox.buffer(site.indices[peer]), data, weight, adds)
            mailbox.record(site.rank, p and p * weight, adds)

        for peer, weight in weights.items():
            if peer not in site.nearby:
                details = {"buffer": site.indices[peer], "p": p and p * weight}
                action: Action = "accumulate" if adds else "put"
                transfer.requests.append(
                    site.ask(peer, action, data, weight, is_guarded=is_guarded, **details)
                )
        self._copy(transfer, site, weights, copy_to, [Lock.MUTEX] * is_guarded, blocking)
        if p is not None:
            self.has_mass = True
            self.p = p * kept
        if kept != 1:
            transfer.conclude = lambda: self._scale(site, operand, kept)
        return transfer

    @timeline.traced(lambda *_, **__: _spans("GET"))
    def get(self, src_weights: Any, is_guarded: bool, blocking: bool) -> Transfer:
        site = self.site
        given = site.sources if src_weights is None else src_weights
        weights = read_weights(given, "src_weights", site.buffers, "an in-neighbour")
        transfer = self._begin(site, weights, is_guarded and blocking)

        def copy_from(peer: int) -> None:
            site.own.write(site.buffers[peer], site.tensor_of(peer), weights[peer], adds=False)

        def count_versions() -> None:
            for peer in weights:
                site.own.ledger.count_version(peer)

        for peer, weight in weights.items():
            if peer not in site.nearby:
                transfer.requests.append(site.ask(peer, "get", b"", weight, is_guarded=is_guarded))
        locks = [Lock.MUTEX, Lock.READING] * is_guarded
        self._copy(transfer, site, weights, copy_from, locks, blocking)
        transfer.conclude = count_versions
        return transfer

    @timeline.traced(lambda *_, **__: ["WIN_SYNC_COMPUTE_AVERAGE", "COMPUTE_AVERAGE"])
    def update(
        self,
        self_weight: Any,
        weights: Any,
        reset: bool,
        clone: bool,
        is_guarded: bool,
        with_p: bool,
    ) -> Any:
        site = self.site
        if self_weight is None and weights is None:
            static = topology.of_ranks()
            self_weight, weights = static.self_weight, static.sources
        else:
            require_pair(self_weight, weights, "neighbor_weights")
            weights = read_weights(weights, "neighbor_weights", site.buffers, "an in-neighbour")
        if not is_guarded:
            return self.combine(site, self_weight, weights, reset, clone, with_p)
        site.refuse_reentry((site.rank, peer) for peer in weights)
        locks = [(site.rank, peer, Lock.MUTEX) for peer in sorted(weights)]
        with site.locked(locks + [(site.rank, peer, Lock.READING) for peer in site.destinations]):
            return self.combine(site, self_weight, weights, reset, clone, with_p)

    def collect(self, is_guarded: bool, with_p: bool) -> Any:
        weights = dict.fromkeys(self.site.sources, 1.0)
        return self.update(1.0, weights, True, False, is_guarded, with_p)

    def combine(
        self, site: Site, own: float, weights: Weights, reset: bool, clone: bool, with_p: bool
    ) -> Any:
        moved, ledger = site.as_moved(self.tensor), site.own.ledger
        operand = moved or Operand(self.tensor)
        output = operand.output(in_place=not clone)
        outputs = [output] if clone or moved else [output, site.home.memory]
        # First, so that a put which comes during the sum still counts as new.
        ledger.clear_versions(site.sources)
        sources = [operand.data, *map(site.buffers.__getitem__, weights)]
        _core.mix(site.dtype, sources, [own, *weights.values()], outputs)
        if with_p:
            self.has_mass = True
            self.p = own * self.p + sum(w * ledger.p(peer) for peer, w in weights.items())
        for peer in weights if reset else ():
            site.clear(peer)
            if with_p:
                ledger.set_p(peer, 0.0)
        finish = operand.finisher(in_place=not clone)
        return finish(output) if finish else output

    @contextlib.contextmanager
    def mutex(self, for_self: bool, ranks: Sequence[int] | None) -> Iterator[None]:
        site = self.site
        default = site.sources if for_self else site.destinations
        peers = read_weights(
            default if ranks is None else ranks,
            "ranks",
            range(session.size()),
            "a rank of this job",
        )
        pairs = sorted((site.rank, peer) if for_self else (peer, site.rank) for peer in peers)
        site.refuse_reentry(pairs)
        with site.locked((host, peer, Lock.MUTEX) for host, peer in pairs):
            site.holders.update(dict.fromkeys(pairs, threading.get_ident()))
            try:
                yield
            finally:
                for pair in pairs:
                    del site.holders[pair]
                self.publish()

    def publish(self) -> None:
        if self.last_site:
            self.last_site.publish(Operand(self.tensor).data)

    def settle(self) -> None:
        """Waits for this rank's own transfers."""
        while self._in_flight:
            self._in_flight[0].settle()
            self._in_flight.popleft()

    def _begin(self, site: Site, peers: Weights, waits_for_mutex: bool) -> Transfer:
        site.require_alive()
        if waits_for_mutex:
            site.refuse_reentry((peer, site.rank) for peer in peers)
        while self._in_flight and (
            len(self._in_flight) >= _MOST_IN_FLIGHT or self._in_flight[0].poll()
        ):
            self._in_flight[0].settle()
            self._in_flight.popleft()
        self._in_flight.append(Transfer(site.queue))
        return self._in_flight[-1]

    def _copy(
        self,
        transfer: Transfer,
        site: Site,
        peers: Weights,
        copy: Callable[[int], None],
        locks: list[Lock],
        blocking: bool,
    ) -> None:
        """Does a transfer's part within the node, one peer at a time."""
        nearby = [peer for peer in peers if peer in site.nearby]

        def copy_all() -> None:
            for peer in nearby:
                if locks:
                    with site.locked((peer, site.rank, which) for which in locks):
                        copy(peer)
                else:
                    copy(peer)

        is_slow = not blocking and (locks or site.bytes >= _BACKGROUND_BYTES)
        if nearby and (is_slow or any(earlier.is_copying for earlier in self._in_flight)):
            transfer.copy_in_background(copy_all)
        else:
            copy_all()

    def _scale(self, site: Site, operand: Operand, factor: float) -> None:
        site.own.write(operand.data, operand.data, factor, adds=False)
        operand.write_back()
        if operand.tensor is self.tensor:
            site.publish(operand.data)
