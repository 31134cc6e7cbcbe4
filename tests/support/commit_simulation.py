"""The real commit protocol under seeded faults, with a greenlet for each rank.

A rank pauses in each collective and before each request to its node's store. The seed decides who
runs next, and at which pauses workers die, nodes vanish and newcomers ask to join.

Each step makes a new token from the last and from the generation, so a step that is redone gets
another. All of a state follows from its token, which shows any mixture of two states.
"""

import itertools
import random
import zlib
from dataclasses import dataclass

import greenlet
import numpy as np

from shoal._elastic.replicas import Diverged
from shoal.runtime.base.errors import HostsUpdatedInterrupt, PeerLost, StateError
from shoal.runtime.base.ranks import RankTable
from support.commit_parts import Shard, Store, Training
from support.simulated_group import Generation, Group

KINDS = ("replicated", "sharded", "per-rank")
# Large enough for a node's ranks to share its copying.
_BULK = np.arange(8192.0)
_SMALL, _SHARDED = np.arange(3.0), 7


class Worker:
    def __init__(self, job, node):
        self.job, self.node = job, node
        self.group = Group(
            self._pause, job.chance, job.stores[node].client(self._pause, self._reach)
        )
        self.training, self.committed_step, self.finished_step = None, 0, 0
        self.is_regrouping, self.is_runnable = True, lambda: not self.is_regrouping
        self.thread = greenlet.greenlet(self._live)
        self.thread.group = self.group

    @property
    def is_survivor(self):
        return bool(self.training and self.training.is_survivor)

    def _pause(self, until=lambda: True):
        self.is_runnable = until
        self.thread.parent.switch()

    def _reach(self, node):
        return None if self.group.has_aborted() else self.job.stores[node]

    def _live(self):
        while True:
            if not self.training or (self.job.kind == "sharded" and not self.is_survivor):
                self.training = self._new_training()  # Shards are made for one size of job.
            training = self.training
            try:
                training.resume()
                self.job.check_resumed(self, self._read())
                self.committed_step = self.finished_step = training.state.step
                self._train()
                training.note_interruption(has_faulted=False)
            except (PeerLost, HostsUpdatedInterrupt) as error:
                training.note_interruption(True, wants_rollback=isinstance(error, Diverged))
            self.group.current.has_aborted = self.is_regrouping = True
            self._pause(lambda: not self.is_regrouping)

    def _new_training(self):
        group, values = self.group, {"step": 0, "bulk": _BULK.copy(), "small": _SMALL.copy()}
        if self.job.kind == "sharded":
            values["shard"] = shard = Shard.blank(_SHARDED, group.rank(), group.size())
            shard.data[:] = shard.offset + np.arange(len(shard.data))
        if self.job.kind == "per-rank":
            values["own"] = np.zeros(2)
        return Training(group, values, per_rank=values.keys() & {"own"})

    def _train(self):
        """Returns after a commit, for a resize."""
        job, state = self.job, self.training.state
        while True:
            self._step(state)
            state.step_done()
            self.finished_step = state.step
            ballot = job.chance(job.commit_rate), bool(job.newcomers)
            commits, regroups = self.group.highest(ballot, "vote")
            if commits or regroups:
                self._save()
            if regroups:
                return

    def _save(self):
        self.training.state.save()
        self.committed_step = self.training.state.step

    def _step(self, state):
        """A fault in its collective leaves the state half changed."""
        token = zlib.crc32(repr((float(state.small[0]), self.group.generation())).encode())
        state.bulk[:] = _BULK + token
        self.group.meet("gradients")
        state.step += 1
        state.small[:] = _SMALL + token
        if self.job.kind == "sharded":
            state.shard.data[:] = token + state.shard.offset + np.arange(len(state.shard.data))
        if self.job.kind == "per-rank":
            state.own[:] = token + self.group.rank()
            self.job.own_values.add(state.own[0])
        self.job.note_step(state.step, token)

    def _read(self):
        """The state's step and token."""
        state, group = self.training.state, self.group
        token = state.small[0]
        assert np.array_equal(state.bulk, _BULK + token), "the state is a mixture"
        assert np.array_equal(state.small, _SMALL + token), "the state is a mixture"
        if self.job.kind == "sharded":
            places = np.arange(_SHARDED)
            due = Shard.blank(_SHARDED, group.rank(), group.size())
            expected = token + places[due.offset : due.offset + len(due.data)]
            assert np.array_equal(state.shard.data, expected), "the shard is another state's"
        return state.step, token


@dataclass
class _Whole:
    """A commit that was on all its generation's nodes: for each part, the nodes that have it."""

    step: int
    holders: list[set[int]]


class CommitSimulation:
    _worker_type, _calm_steps_needed = Worker, 3

    def __init__(self, seed, kind):
        self.choices = choices = random.Random(seed)
        self.kind, self.commit_rate = kind, choices.choice([0.1, 0.5, 1])
        self._fault_rate, self._faults = choices.choice([0.005, 0.02, 0.06]), choices.randint(1, 6)
        self._ids, self._numbers = itertools.count(), itertools.count(1)
        self.stores, self.workers, self.newcomers = {}, [], []
        self._generation, self._nodes = None, []
        # Every state that there has been, and for per-rank state every rank's own value.
        self._history, self.own_values = {(0, 0)}, {0}
        self._whole, self._whole_name = None, None
        self._resumed, self._kept, self._finished = None, {}, 0
        self._calm_steps = 0
        for _ in range(choices.choice([1, 2, 3, 3, 4])):
            self._add_node()

    def chance(self, probability):
        return self.choices.random() < probability

    def run(self):
        """Returns how the job ended."""
        try:
            return self._run()
        except StateError as error:
            assert "shards are lost" in str(error)  # noqa: PT017
            assert not self._is_recoverable(), "a commit was given up though all of it survives"
            return "shards lost"
        finally:
            for worker in self.workers:
                worker.thread.throw()
            for store in self.stores.values():
                store.close()

    def note_step(self, step, token):
        self._history.add((step, token))
        self._calm_steps += not (self._faults or self._generation.has_aborted or self.newcomers)

    def check_resumed(self, worker, resumed):
        self._resumed = self._resumed or resumed
        assert resumed == self._resumed, "the ranks resumed to different states"
        assert resumed in self._history, "there never was such a state"
        assert resumed[0] >= self._finished, "a step that a survivor had finished was lost"
        if self._is_recoverable():
            assert resumed[0] >= self._whole.step, "a whole commit was lost"
        elif self._whole and self.kind == "sharded":
            assert resumed[0] or not self._whole.step, "training began anew, in silence"
        if self.kind == "per-rank":
            self._check_own(worker, worker.training.state.own)

    def _check_own(self, worker, own):
        assert own[0] == own[1], "a rank's own value is a mixture"
        if worker in self._kept:
            assert own[0] == self._kept[worker], "a survivor's own value changed"
        elif self._kept:
            assert np.isclose(own[0], np.mean(list(self._kept.values())), rtol=1e-13), (
                "not the mean"
            )
        else:
            assert any(np.isclose(own[0], list(self.own_values), rtol=1e-13)), "nobody had that"

    def _is_recoverable(self):
        return self._whole and all(each.intersection(self._nodes) for each in self._whole.holders)

    def _run(self):
        while self._calm_steps < self._calm_steps_needed * len(self.workers or [0]):
            if all(worker.is_regrouping for worker in self.workers) and not self._form():
                return "every holder lost"
            runnable = [worker for worker in self.workers if worker.is_runnable()]
            assert runnable, "the ranks wait for each other"
            self.choices.choice(runnable).thread.switch()
            self._look_for_a_whole_commit()
            if self._faults and self.chance(self._fault_rate):
                self._faults -= 1
                for _ in range(self.choices.choice([1, 1, 1, 2, 3])):
                    self._suffer()
        return "trained on"

    def _look_for_a_whole_commit(self):
        commits = [node in self.stores and self.stores[node].newest for node in self._nodes]
        if not all(commits) or (name := commits[0].name) == self._whole_name:
            return
        # Only one that this generation wrote has its parts where they were put.
        is_own = name[0] == self._generation.number
        if any(each.name != name for each in commits) or (commits[0].part_count and not is_own):
            return
        holders = [set() for _ in range(commits[0].part_count)]
        for node, commit in zip(self._nodes, commits, strict=True):
            for part in commit.parts:
                holders[part.owner].add(node)
        assert all(len(each) >= min(2, len(commits)) for each in holders), "a part has no copy"
        step = min(commit.step for commit in commits)
        if self.kind == "per-rank":  # Its ranks commit alone, and go back to the slowest one's.
            step = min(step, self._last_common_step())
        if self._is_recoverable() and step < self._whole.step:
            return  # Going back to an older commit must not lower what is expected.
        self._whole, self._whole_name = _Whole(step, holders or [set(self._nodes)]), name

    def _last_common_step(self):
        return min((each.committed_step for each in self.workers), default=0)

    def _add_node(self):
        node = next(self._ids)
        self.stores[node] = Store(node)
        self.newcomers += [node] * self.choices.randint(1, 2)

    def _suffer(self):
        kind = self.choices.choice(["worker", "node", "new node", "new worker"])
        if kind == "new node" or not self.stores:
            self._add_node()
        elif kind == "new worker":
            self.newcomers.append(self.choices.choice(list(self.stores)))
        elif kind == "node":
            node = self.choices.choice(list(self.stores))
            self._kill([worker for worker in self.workers if worker.node == node])
            self.newcomers = [each for each in self.newcomers if each != node]
            self.stores.pop(node).close()
        elif self.workers:
            self._kill([self.choices.choice(self.workers)])

    def _kill(self, workers):
        for worker in workers:
            self._generation.has_aborted = self._generation.is_broken = True
            self.workers.remove(worker)
            worker.thread.throw()

    def _form(self):
        """As the coordinator does: survivors come first, and with none the stores are needed."""
        survivors = [each for each in self.workers if each.is_survivor]
        stocked = [node for node, store in self.stores.items() if store.newest]
        if not (survivors or stocked) and len(self._history) > 1:
            return False
        if not (self.workers or self.newcomers or stocked):
            self._add_node()
        self.newcomers += [] if survivors else stocked
        self.workers += [self._worker_type(self, node) for node in self.newcomers]
        seats = {}
        for worker in sorted(self.workers, key=lambda each: each not in survivors):
            seats.setdefault(worker.node, []).append(worker)
        self.workers, self.newcomers = list(itertools.chain(*seats.values())), []
        table = RankTable.filling(list(map(len, seats.values())))
        self._generation, self._nodes = Generation(next(self._numbers), table), list(seats)
        self._resumed, self._whole_name = None, None
        is_live = self.kind == "replicated"
        self._finished = max((is_live * each.finished_step for each in survivors), default=0)
        if self.kind == "per-rank":
            self._kept = {each: each.training.state.own[0] for each in survivors}
            self.own_values |= {np.mean(list(self._kept.values()))} if survivors else set()
        for rank, worker in enumerate(self.workers):
            worker.group.enter(self._generation, rank)
            worker.is_regrouping = False
        return True
