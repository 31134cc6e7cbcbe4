"""The optimizers that exchange parameters through windows, and so need not wait for anyone."""

import gc
import weakref
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal._collectives import naming
from shoal._decentralized import topology, windows
from shoal._decentralized.site import Site
from shoal._decentralized.transfer import Transfer
from shoal._decentralized.window import Window
from shoal.torch._optimizers.arguments import Models
from shoal.torch._optimizers.gossip import Gossip, Gossiping, Setting
from shoal.torch._optimizers.hooks import Finish
from shoal.torch._optimizers.schedule import Turn

# The rounds in which a buffer counts. One that counted until it was written again would hold this
# rank at a neighbour's old parameters, for as long as that one waits for a core or puts elsewhere.
_MOST_USES = 2
# For each buffer, the rounds since it was written.
_uses: "weakref.WeakKeyDictionary[Site, dict[int, int]]" = weakref.WeakKeyDictionary()


class _InPlace:
    """The owner of a window that is the parameter itself."""

    def load(self, window: Window) -> None:
        pass

    def store(self, window: Window) -> None:
        pass


class _Weighted:
    """The owner of a push-sum window, which holds the parameter times its mass p."""

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def load(self, window: Window) -> None:
        torch.mul(self._parameter.data, window.p, out=window.tensor)

    def store(self, window: Window) -> None:
        torch.div(window.tensor, window.p, out=self._parameter.data)


class _Windows(Gossip[Any]):
    waits_for_peers = False

    def __init__(self, passes_per_step: int, prefix: str | None = None) -> None:
        super().__init__(passes_per_step)
        self.prefix = f"{prefix}." if prefix else ""
        self.windows: dict[Tensor, Window] = {}

    def blank(self) -> Self:
        twin = super().blank()
        twin.windows = {}
        return twin

    def create(self, parameter: Tensor, name: str) -> Window:
        windows.win_create(parameter, name)
        windows.by_name[name].owner = _InPlace()
        return windows.by_name[name]

    def start(self, parameter: Tensor, name: str) -> Finish:
        if (window := self.windows.get(parameter)) is None:
            raise RuntimeError("the optimizer's windows have been freed by unregister_window()")
        transfer = self.transfer(window)

        def finish() -> None:
            transfer.wait()
            self.take_in(window)

        return finish

    def transfer(self, window: Window) -> Transfer:
        raise NotImplementedError

    def take_in(self, window: Window) -> None:
        """A neighbour that has sent nothing of late leaves its weight to this rank."""
        site, graph = window.site, topology.of_ranks()
        uses = _uses.setdefault(site, dict.fromkeys(site.sources, 0))
        for peer in uses:
            uses[peer] = 1 if site.own.ledger.version(peer) else uses[peer] + 1
        own, weights = None, None
        if stale := [peer for peer in uses if uses[peer] > _MOST_USES]:
            own = graph.self_weight + sum(graph.sources[peer] for peer in stale)
            weights = {peer: each for peer, each in graph.sources.items() if peer not in stale}
        window.update(own, weights, reset=False, clone=False, is_guarded=True, with_p=False)


class _Put(_Windows):
    dst_weights = None

    def plan_round(self, turn: Turn | None) -> Any:
        return turn[0] if turn else self.dst_weights

    def transfer(self, window: Window) -> Transfer:
        how = {"is_guarded": False, "with_p": False, "blocking": False}
        return window.send(window.tensor, False, None, self.plan(), **how)


class _Get(_Windows):
    src_weights = None

    def plan_round(self, turn: Turn | None) -> Any:
        return turn[1] if turn else self.src_weights

    def transfer(self, window: Window) -> Transfer:
        return window.get(self.plan(), is_guarded=True, blocking=False)


class _PushSum(_Windows):
    force_barrier = True
    _self_weight: float | None = None
    _dst_weights: Any = None

    @property
    def self_weight(self) -> float:
        share = 1 / (len(topology.out_neighbor_ranks()) + 1)
        return share if self._self_weight is None else self._self_weight

    @self_weight.setter
    def self_weight(self, weight: float | None) -> None:
        self._self_weight = weight

    @property
    def dst_weights(self) -> Any:
        peers = topology.out_neighbor_ranks()
        uniform = dict.fromkeys(peers, 1 / (len(peers) + 1))
        return uniform if self._dst_weights is None else self._dst_weights

    @dst_weights.setter
    def dst_weights(self, weights: Any) -> None:
        self._dst_weights = weights

    def plan_round(self, turn: Turn | None) -> Any:
        if turn is None:
            return self.self_weight, self.dst_weights
        share = 1 / (len(turn[0]) + 1)
        return share, dict.fromkeys(turn[0], share)

    def create(self, parameter: Tensor, name: str) -> Window:
        # A mass that dwindles, while peers are slow, would underflow in half precision.
        dtype = torch.promote_types(parameter.dtype, torch.float32)
        windows.win_create(parameter.detach().to(dtype, copy=True), name, zero_init=True)
        window = windows.by_name[name]
        window.owner, window.has_mass = _Weighted(parameter), True
        return window

    def transfer(self, window: Window) -> Transfer:
        assert window.owner
        window.owner.load(window)
        self_weight, dst_weights = self.plan() if window.p > _LEAST_MASS else (1.0, {})
        how = {"is_guarded": True, "with_p": True, "blocking": False}
        return window.send(window.tensor, True, self_weight, dst_weights, **how)

    def take_in(self, window: Window) -> None:
        assert window.owner
        window.collect(is_guarded=True, with_p=True)
        window.owner.store(window)


# A rank that hears from nobody stops giving its mass away here, well before float32 loses it.
_LEAST_MASS = 1e-20


class Windowed(Gossiping):
    _strategy: _Windows
    force_barrier = Setting("force_barrier")

    def unregister_window(self) -> None:
        """Frees the optimizer's windows. Every rank must call it, or just drop the optimizer."""
        self._finish_communication()
        windows.free(list(self._strategy.windows.values()))
        self._strategy.windows.clear()

    def _wake(self) -> None:
        if self._is_dormant:  # The original may still have its windows.
            self._strategy.prefix += f"copy{naming.count_use('(copied windows)')}."
        super()._wake()

    def _begin_hooks(self) -> None:
        self._require_free_names()
        weakref.finalize(self, _drop_all, self._strategy.windows).atexit = False
        super()._begin_hooks()

    def _hook(self, parameter: Tensor, name: str) -> None:
        super()._hook(parameter, name)
        self._strategy.windows[parameter] = self._strategy.create(
            parameter, self._strategy.prefix + name
        )

    def _require_free_names(self) -> None:
        names = {self._strategy.prefix + name for name in self._parameter_names.values()}
        if names & windows.by_name.keys():
            gc.collect()  # They may be a dropped optimizer's.
        if taken := sorted(names & windows.by_name.keys()):
            raise ValueError(
                f"a window named {taken[0]!r} exists already; call unregister_window() on its "
                "optimizer, or give a window_prefix"
            )


class WinPut(Windowed):
    dst_weights = Setting("dst_weights")


class PullGet(Windowed):
    src_weights = Setting("src_weights")


class PushSum(Windowed):
    self_weight = Setting("self_weight")
    dst_weights = Setting("dst_weights")


def DistributedWinPutOptimizer(
    optimizer: Optimizer,
    model: Models,
    num_steps_per_communication: int = 1,
    window_prefix: str | None = None,
) -> WinPut:
    """Puts the parameters to the neighbours, and steps from the average of whatever has come."""
    return WinPut.over(optimizer, model, _Put(num_steps_per_communication, window_prefix))


def DistributedPullGetOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> PullGet:
    """Gets the neighbours' parameters as they are, and steps from the average."""
    return PullGet.over(optimizer, model, _Get(num_steps_per_communication))


def DistributedPushSumOptimizer(
    optimizer: Optimizer, model: Models, num_steps_per_communication: int = 1
) -> PushSum:
    """Averages by push-sum, which is unbiased on any connected graph and under any delays."""
    return PushSum.over(optimizer, model, _PushSum(num_steps_per_communication))


def _drop_all(own: dict[Tensor, Window]) -> None:
    for window in own.values():
        windows.drop(window)
