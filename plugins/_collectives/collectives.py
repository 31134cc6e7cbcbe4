"""The collectives, for any framework. A plugin exports the bound methods.

A trailing underscore means in place. `_async` forms return a handle for `synchronize`, and the
tensor must not be changed or resized until then.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic

from shoal._collectives import adasum, handles, session, timeline
from shoal._collectives.framework import Framework, T, framework_of
from shoal._collectives.ops import Adasum, Reducing, resolve_op
from shoal._collectives.process_sets import ProcessSet, global_process_set, members_of
from shoal._collectives.team import team_of
from shoal.runtime._core import Kind


class Collectives(Generic[T]):
    def __init__(self, framework: Framework[T]) -> None:
        self._framework = framework
        self._is_direct = framework.is_direct

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        is_hierarchical_local: bool = False,
    ) -> T:
        """Returns postscale_factor * op(prescale_factor * tensor) over the set's ranks.

        The default op is Average. Every rank gets the same bits. `is_hierarchical_local` keeps it
        within each machine.
        """
        result: T = self._reduce(
            tensor,
            average,
            name,
            op,
            prescale_factor,
            postscale_factor,
            process_set,
            is_hierarchical_local,
            False,
            True,
        )
        return result

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        is_hierarchical_local: bool = False,
    ) -> T:
        """As `allreduce`, but overwrites the tensor and returns it."""
        result: T = self._reduce(
            tensor,
            average,
            name,
            op,
            prescale_factor,
            postscale_factor,
            process_set,
            is_hierarchical_local,
            True,
            True,
        )
        return result

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        is_hierarchical_local: bool = False,
    ) -> int:
        """Starts `allreduce` and returns a handle."""
        result: int = self._reduce(
            tensor,
            average,
            name,
            op,
            prescale_factor,
            postscale_factor,
            process_set,
            is_hierarchical_local,
            False,
            False,
        )
        return result

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
        *,
        is_hierarchical_local: bool = False,
    ) -> int:
        """Starts `allreduce_` and returns a handle."""
        result: int = self._reduce(
            tensor,
            average,
            name,
            op,
            prescale_factor,
            postscale_factor,
            process_set,
            is_hierarchical_local,
            True,
            False,
        )
        return result

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns the root's tensor. Shape and dtype must be the same on all ranks."""
        result: T = self._broadcast(tensor, root_rank, name, process_set, False, True)
        return result

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """As `broadcast`, but overwrites the tensor and returns it."""
        result: T = self._broadcast(tensor, root_rank, name, process_set, True, True)
        return result

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `broadcast` and returns a handle."""
        handle: int = self._broadcast(tensor, root_rank, name, process_set, False, False)
        return handle

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts `broadcast_` and returns a handle."""
        handle: int = self._broadcast(tensor, root_rank, name, process_set, True, False)
        return handle

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenates the ranks' tensors in order along dimension 0, in which they may differ.

        A scalar counts as one row.
        """
        result: T = self._gather(tensor, name, process_set, True)
        return result

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Starts `allgather` and returns a handle."""
        handle: int = self._gather(tensor, name, process_set, False)
        return handle

    def _reduce(
        self,
        tensor: T,
        average: bool | None,
        name: Any,
        op: Any,
        prescale: float,
        postscale: float,
        process_set: ProcessSet,
        is_local: bool,
        in_place: bool,
        blocking: bool,
    ) -> Any:
        if name is True or name is False:  # BlueFog's order.
            is_local, name, op = name, op, None
        if op is None or average is not None:
            op = resolve_op(average, op, stacklevel=4)
        if process_set is not global_process_set or is_local or op == Adasum:
            ranks = (
                session.machines().nodes[session.machine_rank()]
                if is_local
                else members_of(process_set)
            )
            how = Reducing(op, prescale, postscale)
            if op == Adasum:
                return adasum.start(tensor, ranks, how, name, in_place, blocking)
            return team_of(ranks).allreduce(tensor, how, name, in_place, blocking)
        if session.host_uses_queue and self._is_direct(tensor):
            output = tensor if in_place else self._framework.empty_like(tensor)
            alias = finish = None
        elif submit := self._by_engine(Kind.ALLREDUCE, tensor, in_place, op, prescale, postscale):
            return submit(name=name, blocking=blocking)
        else:
            tensor, alias, finish = self._stage(tensor, in_place, reducing=True)
            output = tensor
        return session.queue.allreduce(
            tensor, output, op, prescale, postscale, name, alias, finish, blocking
        )

    def _broadcast(
        self,
        tensor: T,
        root: int,
        name: str | None,
        process_set: ProcessSet,
        in_place: bool,
        blocking: bool,
    ) -> Any:
        if process_set is not global_process_set:
            return team_of(members_of(process_set)).broadcast(
                tensor, root, name, in_place, blocking
            )
        if session.host_uses_queue and self._is_direct(tensor):
            output = tensor if in_place else self._framework.empty_like(tensor)
            alias = finish = None
        elif submit := self._by_engine(Kind.BROADCAST, tensor, in_place, root=root):
            return submit(name=name, blocking=blocking)
        else:
            tensor, alias, finish = self._stage(tensor, in_place, reducing=False)
            output = tensor
        return session.queue.broadcast(tensor, output, root, name, alias, finish, blocking)

    def _gather(self, tensor: T, name: str | None, process_set: ProcessSet, blocking: bool) -> Any:
        if process_set is not global_process_set:
            return team_of(members_of(process_set)).allgather(tensor, name, blocking)
        wrap = self._framework.wrap
        if session.host_uses_queue and self._is_direct(tensor):
            return session.queue.allgather(
                tensor, name, None, lambda rows: wrap(rows, tensor), blocking
            )
        if submit := self._by_engine(Kind.ALLGATHER, tensor, in_place=False):
            return submit(name=name, blocking=blocking)
        staged = self._framework.stage(tensor, reducing=False)
        data = staged.data
        return session.queue.allgather(
            data, name, staged.alias, lambda rows: staged.restore(wrap(rows, data)), blocking
        )

    def _stage(
        self, tensor: T, in_place: bool, reducing: bool
    ) -> tuple[T, str | None, Callable[[T], T]]:
        staged = self._framework.stage(tensor, reducing)
        write = self._framework.writer(tensor, in_place)
        return staged.data, staged.alias, lambda result: write(staged.restore(result))

    def _by_engine(
        self, kind: Kind, tensor: T, in_place: bool, *how: Any, **named: Any
    ) -> Callable[..., Any] | None:
        """A function that submits the request to this worker's engine, if that is its way."""
        framework = self._framework
        data = framework.for_engine(tensor, session.engine_devices)
        if data is None:
            return None
        from shoal.runtime.engines.fusion import Operation  # It imports torch.

        named["in_place"] = in_place and Operation.can_overwrite(data)
        engines, operation = session.engines(), Operation(kind, data, *how, **named)
        if not engines.can_run(operation):
            return None
        write = None if kind == Kind.ALLGATHER else framework.writer(tensor, in_place)

        def finish(result: Any) -> T:
            converted = framework.from_engine(result, tensor)
            return write(converted) if write else converted

        return functools.partial(engines.submit, operation, finish=finish)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Waits until every rank has called it. Requests in flight neither delay it nor wait for it."""
    if process_set is global_process_set and not (timeline.is_on or session.before_barrier):
        session.queue.barrier()
        return
    for callback in session.before_barrier:
        callback()
    # Before, for the ranks that read this one's timeline, and after, for what ends meanwhile.
    timeline.catch_up()
    if process_set is global_process_set:
        session.queue.barrier()
    else:
        team_of(members_of(process_set)).barrier()
    timeline.catch_up()


def broadcast_all(tensors: dict[str, Any], root_rank: int) -> None:
    """In place."""
    handles.run_all(
        tensors,
        lambda each, name: Collectives(framework_of(each)).broadcast_async_(each, root_rank, name),
    )
