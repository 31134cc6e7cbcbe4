"""A process group. torch calls these methods, with ranks that count within the group."""

import functools
import itertools
import os
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from shoal._collectives import handles, session
from shoal._collectives.team import Team
from shoal.runtime.protocol.requests import DAEMON_VARIABLE
from shoal.torch._backend import monitoring
from shoal.torch._backend.profiling import profiled
from shoal.torch._backend.routes import Routes, Started, concatenated, spread
from shoal.torch._backend.work import Finisher, PendingWork, ReceiptFromAnyone, Work

_Tensors = list[Tensor]
_Base: Any = dist.ProcessGroup
_ENDED = "this process group is from before a resize; make groups inside elastic.run"
_OUT_OF_STEP = (
    "an earlier call on this process group has timed out, and would take the messages that are "
    "meant for this one; make a new group"
)


class Group(_Base):  # type: ignore[misc]
    _device_types: ClassVar = [torch.device("cpu"), torch.device("cuda")]

    def __init__(self, options: Any, channel: str) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._rank: int = options.group_rank
        self._members = list(options.global_ranks_in_group or range(options.group_size))
        self._channel = channel
        self.has_ended = False
        self._timed_out = threading.Event()
        self.split_numbers = itertools.count(1)
        # In a mix of backends, the group of the other devices.
        self.partner: Any = None
        self.set_timeout(options.timeout)
        self._name: str = options.group_id
        self._description = ""
        self._store: Store = options.store
        # A receive may wait for long, and must not hold up the collectives' futures.
        self._finisher, self._pair_finisher = Finisher(), Finisher()
        self._generation = session.generation() if session.has_joined() else None

    def rank(self) -> int:
        if self.has_ended:
            raise ValueError(_ENDED)
        return self._rank

    def size(self) -> int:
        if self.has_ended:
            raise ValueError(_ENDED)
        return len(self._members)

    def set_timeout(self, timeout: timedelta) -> None:
        """Under `launch`, torch's default gives way to --hang-timeout, which knows the culprit."""
        is_watched = timeout == dist.default_pg_timeout and DAEMON_VARIABLE in os.environ
        self.timeout, self._limit = timeout, None if is_watched else timeout
        if self.partner:
            self.partner.set_timeout(timeout)

    def shutdown(self) -> None:
        if self.partner in dist.distributed_c10d._world.pg_map:
            dist.destroy_process_group(self.partner)

    def getBackendName(self) -> str:
        return "shoal"

    def get_group_store(self) -> Store:
        return self._store

    # torch keeps these two in a device's backend, which a group in Python does not have.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def _get_backend(self, device: torch.device) -> Any:
        if self.partner and torch.device(device.type) in self.partner._device_types:
            return self.partner._get_backend(device)
        return _Capabilities

    @profiled("all_reduce")
    def allreduce(self, tensors: _Tensors, opts: Any = None) -> Work:
        op = _op_of(opts)
        return self._work([self._allreduce(each, op) for each in tensors], tensors)

    allreduce_coalesced = allreduce

    @profiled("reduce")
    def reduce(self, tensors: _Tensors, opts: Any) -> Work:
        """Only the root's tensor changes."""
        (tensor,) = tensors
        total = tensor if self.rank() == opts.rootRank else tensor.detach().clone()
        return self._work([self._allreduce(total, _op_of(opts))], tensors)

    @profiled("broadcast")
    def broadcast(self, tensors: _Tensors, opts: Any) -> Work:
        root = getattr(opts, "rootRank", opts)
        return self._work([self._routes().broadcast(each, root) for each in tensors], tensors)

    @profiled("all_gather", inputs_at=1)
    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        started = []
        for parts, tensor in zip(outputs, inputs, strict=True):
            self._require_one_each(parts)
            handle = self._routes().allgather(tensor, None).handle
            started.append(Started(handle, functools.partial(spread, outputs=parts)))
        return self._work(started, [each for parts in outputs for each in parts])

    def allgather_coalesced(
        self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([list(each) for each in zip(*outputs, strict=True)], inputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    @profiled("all_gather", inputs_at=1)
    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        pairs = list(zip(inputs, outputs, strict=True))
        for tensor, output in pairs:
            self._require_share(tensor, output)
        return self._work([self._routes().allgather(*pair) for pair in pairs], outputs)

    @profiled("reduce_scatter", inputs_at=1)
    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> Work:
        started = []
        for output, parts in zip(outputs, inputs, strict=True):
            self._require_one_each(parts)
            _require_like(parts[self.rank()], output)
            counts = [each.numel() for each in parts]
            started.append(
                self._routes().reducescatter(concatenated(parts), counts, _op_of(opts), output)
            )
        return self._work(started, outputs)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @profiled("reduce_scatter", inputs_at=1)
    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        started = []
        for output, tensor in zip(outputs, inputs, strict=True):
            self._require_share(output, tensor)
            counts = [output.numel()] * self.size()
            started.append(self._routes().reducescatter(tensor, counts, _op_of(opts), output))
        return self._work(started, outputs)

    @profiled("all_to_all", inputs_at=1)
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> Work:
        _require_like(output[:0], tensor[:0])
        self._rows_for_each(output, received)
        started = self._routes().alltoall(tensor, self._rows_for_each(tensor, sent), output)
        return self._work([started], [output])

    @profiled("all_to_all", inputs_at=1)
    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        return self._exchange(self._routes().team, self._by_rank(inputs), self._by_rank(outputs))

    @profiled("gather", inputs_at=1)
    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        into = self._by_rank(outputs[0]) if self.rank() == opts.rootRank else {}
        return self._exchange(self._routes().team, {opts.rootRank: inputs[0]}, into)

    @profiled("scatter", inputs_at=1)
    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        sent = self._by_rank(inputs[0]) if self.rank() == opts.rootRank else {}
        return self._exchange(self._routes().team, sent, {opts.rootRank: outputs[0]})

    @profiled("send")
    def send(self, tensors: _Tensors, destination: int, tag: int) -> Work:
        return self._exchange(self._tagged(tag), {destination: tensors[0]}, {})

    @profiled("recv")
    def recv(self, tensors: _Tensors, source: int, tag: int) -> Work:
        return self._exchange(self._tagged(tag), {}, {source: tensors[0]})

    def recv_anysource(self, tensors: _Tensors, tag: int) -> ReceiptFromAnyone:
        def begin() -> Work | None:
            senders = self._tagged(tag).senders()
            return self._recv_from_found(tensors, senders[0], tag) if senders else None

        return ReceiptFromAnyone(begin, self._limit)

    @profiled("recvAnySource")
    def _recv_from_found(self, tensors: _Tensors, sender: int, tag: int) -> Work:
        return self._exchange(self._tagged(tag), {}, {self._members.index(sender): tensors[0]})

    @profiled("barrier")
    def barrier(self, opts: Any = None) -> Work:
        """A worker that starts late has nobody to wait for: the others are long past it."""
        started = [] if session.is_late() else [self._routes().team.barrier(False)]
        # An unset timeout is negative.
        limit = opts.timeout if opts and opts.timeout > timedelta(0) else self._limit
        return Work(PendingWork(started, [], None, limit, self._timed_out), self._finisher)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        if session.is_late():
            return
        team = self._tagged("roll call")
        if self.rank():
            monitoring.answer_roll(team, self._limit)
        else:
            monitoring.call_roll(team, self.timeout if timeout is None else timeout, wait_all_ranks)

    # The names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _routes(self) -> Routes:
        if session.generation() != self._generation:
            raise ValueError(_ENDED)
        if self._timed_out.is_set():
            raise RuntimeError(_OUT_OF_STEP)
        return self._lasting_routes

    @functools.cached_property
    def _lasting_routes(self) -> Routes:
        return Routes(self._members, self._channel)

    def _tagged(self, tag: int | str) -> Team:
        return Team(self._routes().team.ranks, f"group {self._channel} tag {tag}")

    def _allreduce(self, tensor: Tensor, op: Any) -> Started:
        if not tensor.is_sparse:
            return self._routes().allreduce(tensor, op)
        if op != dist.ReduceOp.SUM:
            raise ValueError("a sparse allreduce can only sum")
        own, team = tensor.detach().coalesce(), self._routes().team
        parts = (team.allgather(each, None, False) for each in (own.indices().T, own.values()))

        def finish(gathered: Sequence[Tensor]) -> None:
            entries = (gathered[0].T, gathered[1], tensor.shape)
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(torch.sparse_coo_tensor(*entries, check_invariants=True).coalesce())

        return Started(handles.group(parts), finish)

    def _exchange(self, team: Team, sent: dict[int, Tensor], into: dict[int, Tensor]) -> Work:
        outputs, source = list(into.values()), next(iter(into), -1)
        if (own := self.rank()) in sent.keys() & into.keys():
            into.pop(own).detach().copy_(sent.pop(own).detach())
        if not (sent.keys() | into.keys()) <= set(range(self.size())):
            raise ValueError(f"the group has only the ranks 0 to {self.size() - 1}")
        by_job_rank = (
            {self._members[r]: each for r, each in side.items()} for side in (sent, into)
        )
        pending = PendingWork(
            team.exchange(*by_job_rank), outputs, None, self._limit, self._timed_out
        )
        return Work(pending, self._pair_finisher, source)

    def _work(self, started: list[Started], outputs: _Tensors) -> Work:
        def finish(*results: Any) -> None:
            for each, result in zip(started, results, strict=True):
                if each.finish:
                    each.finish(result)

        begun = [each.handle for each in started]
        pending = PendingWork(begun, outputs, finish, self._limit, self._timed_out)
        return Work(pending, self._finisher)

    def _by_rank(self, tensors: _Tensors) -> dict[int, Tensor]:
        self._require_one_each(tensors)
        return dict(enumerate(tensors))

    def _require_one_each(self, tensors: _Tensors) -> None:
        if len(tensors) != self.size():
            raise ValueError(
                f"expected a tensor for each of {self.size()} ranks, not {len(tensors)}"
            )

    def _require_share(self, share: Tensor, whole: Tensor) -> None:
        if share.dtype != whole.dtype or share.numel() * self.size() != whole.numel():
            raise ValueError(
                f"{self.size()} shares of {_describe(share)} do not make up {_describe(whole)}"
            )

    def _rows_for_each(self, tensor: Tensor, splits: list[int]) -> list[int]:
        counts = list(splits) or [len(tensor) // self.size()] * self.size()
        if len(counts) != self.size() or sum(counts) != len(tensor) or min(counts) < 0:
            raise ValueError(
                f"{len(tensor)} rows cannot be split among {self.size()} ranks as {counts}"
            )
        return counts


class LastingGroup(Group):
    """An elastic job's default group. One that was saved before a resize acts as the newest.

    torch fixes a group's size in C++, so each generation needs an object of its own. They all share
    their attributes, and are equal.
    """

    _attributes: ClassVar[dict[str, Any]] = {}

    def __init__(self, options: Any, channel: str) -> None:
        super().__init__(options, channel)
        self._attributes.clear()
        self._attributes.update(vars(self))
        self.__dict__ = self._attributes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LastingGroup)

    def __hash__(self) -> int:
        return hash(LastingGroup)

    def getRank(self) -> int:
        return self.rank()

    def getSize(self) -> int:
        return self.size()


class _Capabilities:
    """What torch asks of a device's backend."""

    supports_splitting = supports_coalescing = supports_time_estimate = False


def _op_of(opts: Any) -> Any:
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    return op if isinstance(op, dist.ReduceOp) and hasattr(op, "op") else dist.ReduceOp(op)


def _require_like(given: Tensor, expected: Tensor) -> None:
    if given.dtype != expected.dtype or given.numel() != expected.numel():
        raise ValueError(f"{_describe(given)} do not fit {_describe(expected)}")


def _describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} elements of {tensor.dtype}"
