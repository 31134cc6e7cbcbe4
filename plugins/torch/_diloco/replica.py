"""One rank's part in the outer loop: when rounds begin and end, and what follows a resize."""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._collectives import session
from shoal._collectives.background import Task
from shoal._collectives.islands import Islands
from shoal._collectives.objects import allgather_object, broadcast_object
from shoal._collectives.ops import Sum
from shoal._collectives.process_sets import ProcessSet, global_process_set
from shoal.runtime.base.errors import HorovodInternalError
from shoal.torch._diloco import handover
from shoal.torch._diloco.fragment import Fragment, Outcome, Round, divide
from shoal.torch._diloco.plan import Plan, Standing, Status, plan, replicas_in
from shoal.torch._diloco.settings import Settings
from shoal.torch._tensors import collectives


class _Members(ProcessSet):
    """Needs no registering. A rank that is alone counts as outside it, and so reduces nothing."""

    def __init__(self, ranks: Sequence[int]) -> None:
        super().__init__(ranks)
        self.process_set_id = -1

    def included(self) -> bool:
        return len(self._ranks) > 1


class Replica:
    """All of a replica's ranks have the same local weights, and take each decision together."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        models: Sequence[nn.Module],
        settings: Settings,
        label: Hashable,
        name: str,
    ) -> None:
        self.parameters, self.models, self.settings = parameters, models, settings
        self._label, self._name = label, name
        self.fragments = divide(parameters, settings)
        self.status, self.steps = Status.FRESH, 0
        self._history: tuple[object, ...] = ()
        # These are of one generation, the one with that queue.
        self._queue: object = None
        self._islands: Islands | None = None
        self._arrival: handover.Arrival | None = None
        self.members = global_process_set
        self.sees_regroup: weakref.WeakMethod[Callable[[], bool]] | None = None

    def __getstate__(self) -> dict[str, object]:
        lost: dict[str, object] = dict.fromkeys(("_queue", "_islands", "_arrival", "sees_regroup"))
        return vars(self) | lost | {"status": Status.FRESH, "members": global_process_set}

    @property
    def has_met(self) -> bool:
        """Whether it knows this generation's replicas."""
        return self._queue is session.queue

    def meet(self) -> list[Standing]:
        """All ranks of the job call this together, and likewise `regroup` and `merge`."""
        standings = allgather_object(self._standing(), f"{self._name}'s replicas")
        self._islands, self._queue = Islands(replicas_in(standings)), session.queue
        is_all = len(self._islands.groups) == 1
        self.members = global_process_set if is_all else _Members(self._islands.own)
        return standings

    def regroup(self, optimizer: Optimizer) -> None:
        """Before the first step, and in each new generation."""
        self._keep_what_has_arrived(optimizer)
        if self.status is Status.FRESH and not len(self.fragments[0].shared):
            for each in self.fragments:
                each.adopt(each.local(), np.zeros(each.count, np.float32), 0)
        standings = self.meet()
        if all(each.status is Status.FRESH for each in standings):
            self._start_alike(standings)
        else:
            self._follow(plan(standings, self._present.groups), standings, optimizer)
        self._history = session.generation(), self._present.own[0]
        for fragment in self.fragments:
            fragment.rounds_begun = 0

    def end_step(self, samples: float, optimizer: Optimizer) -> None:
        self.steps += 1
        for fragment in self.fragments:
            fragment.samples += samples
        self._take_in(optimizer)
        for number, fragment in enumerate(self.fragments):
            if self.settings.has_turn(number, self.steps) and self._finish_unless_stopped(fragment):
                self._begin(number, fragment, is_merge=False)
                if self.settings.delay == 0:
                    self._finish_unless_stopped(fragment)

    def merge(self) -> None:
        """Replicas may be at different steps, so some have yet to begin the others' rounds."""
        own = [each.rounds_begun for each in self.fragments]
        everyones = allgather_object(own, f"{self._name}'s merge")
        for number, fragment in enumerate(self.fragments):
            if own[number] < max(each[number] for each in everyones):
                self._begin(number, fragment, is_merge=False)
        for number, fragment in enumerate(self.fragments):
            self._begin(number, fragment, is_merge=True)
        for fragment in self.fragments:
            self._finish(fragment)
        for fragment in () if self._arrival else self.fragments:
            fragment.set_local(fragment.shared)

    def wait_for_shared_weights(self) -> None:
        """One rank may do this alone."""
        if self._arrival:
            self._arrival.absorb()

    def wait_for_state(self, optimizer: Optimizer) -> None:
        if self._arrival:
            handover.install(self._arrival.absorb(), self.models)
            for fragment in self.fragments:
                fragment.set_local(fragment.shared)
                fragment.samples = 0
            optimizer.state.clear()
            self._arrival, self.status = None, Status.READY

    def count_members(self, *flags: float) -> list[float]:
        """Adds each up over the replica's ranks."""
        if len(self._present.own) == 1:
            return list(flags)
        own = torch.tensor(flags, dtype=torch.float64, device="cpu")
        collectives.allreduce_(own, None, f"{self._name}'s replica", Sum, process_set=self.members)
        return own.tolist()

    def state_dict(self) -> dict[str, Any]:
        """By parameter, so that it can be loaded with other settings."""
        saved: dict[str, Any] = {"steps": self.steps, "shared": [], "momentum": []}
        for key in ("shared", "momentum") if len(self.fragments[0].shared) else ():
            parts = dict(pair for f in self.fragments for pair in f.parts(getattr(f, key)))
            saved[key] = [parts[each] for each in self.parameters]
        return saved

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        saved = saved or {"steps": 0, "shared": [], "momentum": []}
        shapes = [each.shape for each in saved["shared"]]
        if shapes and shapes != [each.shape for each in self.parameters]:
            raise ValueError("the saved shared weights do not fit the parameters that are trained")
        for fragment in self.fragments:  # The next round takes the same name.
            with contextlib.suppress(HorovodInternalError):
                if fragment.round:
                    fragment.round.task.wait()
        self._load_arrays(saved)
        self.status, self.steps, self._arrival = Status.FRESH, saved["steps"], None

    @property
    def _present(self) -> Islands:
        assert self._islands
        return self._islands

    def _begin(self, number: int, fragment: Fragment, is_merge: bool) -> None:
        self._finish(fragment)
        codec, samples = self.settings.codec, fragment.samples
        (weight,) = self.count_members(samples)
        sent = None if self._arrival else fragment.encode_progress()
        if sent is None:
            weight = samples = 0
        own = np.zeros(codec.size(fragment.count), np.uint8) if sent is None else sent
        name = f"{self._name}'s fragment {number}"
        task = Task(self._present.mean(codec, own, fragment.count, weight, name), is_owed=True)
        fragment.round, fragment.samples = Round(task, self.steps, is_merge, sent, samples), 0
        fragment.rounds_begun += 1

    def _finish(self, fragment: Fragment) -> None:
        if fragment.round:
            outcome = Outcome(fragment.round.task.wait()[0], fragment.round.is_merge)
            if self._arrival:
                self._arrival.missed.append((fragment, outcome))
                fragment.round = None
            else:
                fragment.apply(outcome)

    def _finish_unless_stopped(self, fragment: Fragment) -> bool:
        """A slower replica that has stopped for a resize will never begin this round."""
        if fragment.round and (sees_regroup := self.sees_regroup and self.sees_regroup()):
            fragment.round.task.wait_unless(sees_regroup)
            if self.count_members(not fragment.round.task.is_done)[0]:
                return False
        self._finish(fragment)
        return True

    def _take_in(self, optimizer: Optimizer) -> None:
        """What is due, or with no fixed delay, what has reached all of the replica's ranks."""
        rounds = {each: each.round for each in self.fragments if each.round}
        if (delay := self.settings.delay) is not None:
            for fragment, each in rounds.items():
                if self.steps - each.began_at >= delay:
                    self._finish_unless_stopped(fragment)
            rounds = {}
        if not (rounds or self._arrival):
            return
        tasks = [each.task for each in (*rounds.values(), self._arrival) if each]
        lacking = self.count_members(*(not each.is_done for each in tasks))
        for fragment, count in zip(rounds, lacking, strict=False):
            if not count:
                self._finish(fragment)
        if self._arrival and not lacking[-1]:
            self.wait_for_state(optimizer)

    def _keep_what_has_arrived(self, optimizer: Optimizer) -> None:
        for fragment in self.fragments:
            if fragment.round and fragment.round.task.has_succeeded:
                self._finish(fragment)
        if self._arrival and self._arrival.task.has_succeeded:
            self.wait_for_state(optimizer)
        self._arrival = None

    def _standing(self) -> Standing:
        trained, fragments = set(self.parameters), self.fragments
        digest = 0
        for each in fragments if self.status is Status.FRESH else ():
            digest = zlib.crc32(each.momentum.data, zlib.crc32(each.shared.data, digest))
        frozen = {
            name: handover.sampled_digest(each)
            for name, each in handover.tensors_of(self.models).items()
            if isinstance(each, nn.Parameter) and each not in trained
        }
        agreed = vars(self.settings) | {"number of weights": [each.count for each in fragments]}
        return Standing(
            agreed | {"codec": f"{self.settings.codec.bits} bits"},
            ("node", session.machine_rank()) if self._label is None else self._label,
            self.status,
            self.steps,
            tuple(each.version for each in fragments),
            tuple(each.last is not None for each in fragments),
            self._history,
            sum(each.rounds_begun for each in fragments),
            digest,
            frozen,
        )

    def _start_alike(self, standings: Sequence[Standing]) -> None:
        """From rank 0's shared weights."""
        if any(each.digest != standings[0].digest for each in standings):
            saved = handover.broadcast_tree(self.state_dict(), 0, global_process_set)
            self._load_arrays(saved)
            for fragment in self.fragments:
                fragment.set_local(fragment.shared)
        for fragment in self.fragments:
            fragment.version, fragment.round = 0, None
        self.status, self.steps = Status.READY, standings[0].steps

    def _follow(self, plan: Plan, standings: Sequence[Standing], optimizer: Optimizer) -> None:
        rank, islands = session.rank(), self._present
        for number, teller in sorted(plan.tellers.items()):
            fragment = self.fragments[number]
            missed = broadcast_object(fragment.last, teller, f"{self._name}'s last round")
            if missed and rank in plan.sound and fragment.version < plan.versions[number]:
                fragment.apply(missed)
        for fragment in self.fragments:
            fragment.drop_round()
        if rank not in plan.sound:
            self.status = Status.WAITING
        if (source := plan.sources.get(islands.own[0])) is not None:
            self._copy_member(source, plan, standings, optimizer)
        self.steps = plan.steps
        for members in islands.groups:
            if (donor := plan.donors.get(members[0])) == rank:
                more = self._untrained([standings[each] for each in (rank, *members)])
                handover.donate(islands, members, self.fragments, more)
            elif donor is not None and members is islands.own:
                self._arrival = handover.Arrival(islands, donor, self.fragments, plan.versions)

    def _copy_member(
        self, source: int, plan: Plan, standings: Sequence[Standing], optimizer: Optimizer
    ) -> None:
        own = None
        if session.rank() == source:
            more = self._untrained([standings[each] for each in self._present.own])
            own = list(self.parameters), more, optimizer.state_dict()
        weights, more, saved = handover.broadcast_tree(own, source, self.members)
        if own:
            return
        optimizer.load_state_dict(saved)
        for fragment, version in zip(self.fragments, plan.versions, strict=True):
            fragment.version = version
        for parameter, value in zip(self.parameters, weights, strict=True):
            parameter.detach().copy_(value)
        handover.install(more, self.models)
        self.status = Status.READY

    def _untrained(self, standings: Sequence[Standing]) -> dict[str, Tensor]:
        """The buffers, and those frozen parameters that differ between these ranks."""
        return {
            name: each
            for name, each in handover.tensors_of(self.models).items()
            if not isinstance(each, nn.Parameter)
            or len({s.frozen.get(name) for s in standings}) > 1
        }

    def _load_arrays(self, saved: dict[str, Any]) -> None:
        for fragment in self.fragments:
            arrays = []
            for key in ("shared", "momentum"):
                values = dict(zip(self.parameters, saved[key], strict=False))
                arrays.append(flat := np.empty(fragment.count if values else 0, np.float32))
                for parameter, part in fragment.parts(flat) if values else ():
                    part.copy_(values[parameter])
            fragment.adopt(arrays[0], arrays[1], 0)
            fragment.round = None
