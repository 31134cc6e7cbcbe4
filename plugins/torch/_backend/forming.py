"""Makes process groups, and makes them again after an elastic job's resize."""

import contextlib
import functools
import sys
import weakref
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store, _register_comm_hook
from torch.nn.parallel import DistributedDataParallel

from shoal._collectives import session, timeline
from shoal.runtime.base import foreign
from shoal.torch._backend import late, power_sgd, samplers
from shoal.torch._backend.group import Group, LastingGroup
from shoal.torch._backend.lifetimes import keep_what_reducers_are_given

# Each with how many hooks it was copied with. torch lists those, but does not register them.
_replicas: weakref.WeakKeyDictionary[DistributedDataParallel, int] = weakref.WeakKeyDictionary()
_default_groups = 0


def create_group(options: Any) -> Group:
    rank, size = options.group_rank, options.group_size
    if not options.global_ranks_in_group:
        if not session.is_initialized():
            with foreign.offering(foreign.ForeignJob(rank, size, store=options.store)):
                session.init()
        if (rank, size) != (session.rank(), session.size()):
            raise ValueError(
                f"init_process_group was told of rank {rank} of {size}, "
                f"but this process is rank {session.rank()} of {session.size()} in its job"
            )
    else:
        session.init()
    timeline.start_as_set()
    keep_what_reducers_are_given()
    _complete_cpu_streams()
    if session.is_elastic():
        _follow_replicas()
    kind = LastingGroup if session.is_elastic() and not options.global_ranks_in_group else Group
    return kind(options, _channel_for(options))


def _channel_for(options: Any) -> str:
    """torch's names start over with each default group, but a call that timed out is still about.

    An elastic job's ranks cannot count, since they start at different times.
    """
    global _default_groups
    _default_groups += not (options.global_ranks_in_group or session.is_elastic())
    return f"{options.group_id}{f' of world {_default_groups}' * (_default_groups > 1)}"


def _complete_cpu_streams() -> None:
    """FSDP2 calls these on any device. Older releases lack them, or trip over their result."""
    stream_class: Any = torch.cpu.Stream
    if torch.__version__ < "2.10":
        stream_class.record_event = lambda stream: torch.cpu.Event()
        stream_class.wait_event = lambda stream, event: None


class _NoStore(Store):
    def _refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError(
            'a job that can resize in process has no store, so all its groups must use "shoal"'
        )

    set = get = add = wait = check = compare_set = _refuse  # type: ignore[assignment]


_NO_STORE = _NoStore()


def elastic_rendezvous() -> tuple[Store, int, int]:
    session.init()
    return _NO_STORE, session.rank(), session.size()


@functools.cache
def _follow_replicas() -> None:
    """DistributedDataParallel has no hook for its construction, in which it communicates."""
    replica_class: Any = DistributedDataParallel
    construct, set_state = replica_class.__init__, replica_class.__setstate__
    register = replica_class._register_builtin_comm_hook

    @functools.wraps(construct)
    def construct_and_note(self: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
        # A late worker gets its parameters in elastic.run.
        with late.without_first_sync() if session.is_late() else contextlib.nullcontext():
            construct(self, *map(_newest, arguments), **{k: _newest(v) for k, v in options.items()})
        _replicas[self] = 0

    def set_state_and_note(self: Any, state: dict[str, Any]) -> None:
        set_state(self, state)
        if self not in _replicas:
            _replicas[self] = len(self._comm_hooks)
            vars(self).pop("_builtin_comm_hook", None)

    def register_and_note(self: Any, comm_hook_type: object) -> None:
        register(self, comm_hook_type)
        self._builtin_comm_hook = comm_hook_type

    replica_class.__init__, replica_class.__setstate__ = construct_and_note, set_state_and_note
    replica_class._register_builtin_comm_hook = register_and_note
    samplers.follow()
    if session.is_late():
        late.distribute_own_tensors()
    session.after_rendezvous.append(_regroup)


def _newest(argument: object) -> object:
    """An old release's C++ would take a saved default group's first size."""
    return dist.group.WORLD if isinstance(argument, LastingGroup) else argument


def _regroup() -> None:
    old = dist.group.WORLD
    if not isinstance(old, Group):
        return
    backend, position = dist.get_backend(), (old.rank(), old.size())
    groups = [each for each in dist.distributed_c10d._world.pg_map if type(each) is Group]
    dist.destroy_process_group()
    for group in groups:
        group.has_ended = True
    excepthook = sys.excepthook  # Each call would wrap it once more.
    dist.init_process_group(
        backend,
        timeout=old.timeout,
        store=_NO_STORE,
        rank=session.rank(),
        world_size=session.size(),
    )
    sys.excepthook = excepthook
    for replica in [each for each in _replicas if each.process_group == old]:
        _renew(replica)
    samplers.renew(position, (session.rank(), session.size()))


def _renew(replica: Any) -> None:
    """A new reducer. The old one has the old divisor, and buckets that a newcomer's lacks."""
    replica._remove_autograd_hooks()
    state = {
        k: v for k, v in vars(replica).items() if k not in ("process_group", "reducer", "logger")
    }
    if "forward_sync_buffers" in state:
        state["broadcast_buffers"] = state["forward_sync_buffers"]
    fresh = ("_has_rebuilt_buckets", "_static_graph_delay_allreduce_enqueued")
    replica.__setstate__(state | dict.fromkeys(fresh, False) | {"require_forward_param_sync": True})
    for hook, hook_state in replica._comm_hooks[_replicas[replica] :]:
        _register_comm_hook(replica.reducer, hook_state, power_sgd.renewed(hook, hook_state))
    if "_builtin_comm_hook" in state:
        replica._register_builtin_comm_hook(state["_builtin_comm_hook"])
