"""The commit simulation with the real sampler, balancer and check for corruption.

Ranks also turn slow, and bits flip in their weights. Each has a clock of its own, which its work
moves on. The arithmetic is in integers, so the weights after each step must be one process's
exactly: a sample that is skipped or repeated shows, and so does a gradient from damaged weights.
"""

import functools
import itertools
from collections import deque

import greenlet
import numpy as np

from shoal._data import dealer, work_clock
from shoal._data.samplers import GlobalBatchSampler
from shoal._data.stepping import Stepper
from shoal._elastic import replicas
from shoal._elastic.values import Values
from support.commit_parts import Training
from support.commit_simulation import CommitSimulation, Worker

_SAMPLES, _BATCH, _MICRO_BATCH, _WEIGHTS = 2500, 96, 40, 16
_SAMPLE_SECONDS, _SLOWNESS = 0.005, 4
# The balancer looks back over 20 windows, of three steps here.
_CALM_STEPS = 75
# More would be taken for a script that keeps its ranks apart on purpose.
_MOST_FLIPS = 3


def _gradient(weights, samples):
    factors = np.array(samples, np.int64)[:, None] * 2 + 1
    return (factors * (weights ^ (weights >> 7)) + factors // 3).sum(axis=0)


def _first_weights():
    return np.arange(1, _WEIGHTS + 1, dtype=np.int64)


@functools.cache
def _undisturbed(step):
    if not step:
        return _first_weights()
    sampler, weights = GlobalBatchSampler(range(_SAMPLES), _BATCH), _undisturbed(step - 1)
    batch = sampler._global_batch(*divmod(step - 1, sampler.steps_per_epoch))
    return weights + _gradient(weights, batch)


class _Stepper(Stepper):
    def _set_rules(self, reducers, balance):
        self._dealer.set_rules(is_padded=False, limits=(1, _BATCH))


class _Sampler(GlobalBatchSampler):
    _stepper = _Stepper


class _Loader:
    """Reads so many micro-batches ahead."""

    def __init__(self, sampler, lead):
        self.batch_sampler, self._lead = sampler, lead

    def __iter__(self):
        batches = iter(self.batch_sampler)
        ready = deque(itertools.islice(batches, self._lead))
        while ready.extend(itertools.islice(batches, 1)) or ready:
            yield ready.popleft()


class Trainer(Worker):
    def __init__(self, job, node):
        super().__init__(job, node)
        self.thread.worker = self
        self.now = self.waited = 0.0
        self.slowness, self.is_in_step = 1, False
        self._lead = job.choices.choice([0, 2, 5])

    def combine(self, values, how, name):
        """The ranks' clocks meet too."""
        times, everyones = zip(*self.group.gather((self.now, values), name), strict=True)
        self.now, self.waited = max(times), self.waited + max(times) - self.now
        return how(everyones, axis=0)

    def _new_training(self):
        sampler = _Sampler(range(_SAMPLES), _BATCH, _MICRO_BATCH)
        return Training(self.group, {"step": 0, "weights": _first_weights(), "sampler": sampler})

    def _train(self):
        self._steps = self._all_steps(self.training.state.sampler)
        try:
            super()._train()
        except replicas.Diverged:
            self.job.note_finding(self)
            raise
        finally:
            self.is_in_step = False

    def _all_steps(self, sampler):
        while True:
            yield from sampler.steps(_Loader(sampler, self._lead))

    def _step(self, state):
        total, began = np.zeros(_WEIGHTS, np.int64), self.now
        self.is_in_step = True
        for batch, _ in next(self._steps):
            self._pause()
            total += _gradient(state.weights, batch)
            noise = self.job.choices.uniform(0.97, 1.03)
            self.now += len(batch) * _SAMPLE_SECONDS * self.slowness * noise
        state.weights += self.combine(total, np.sum, "gradients")
        state.step += 1
        self.is_in_step = False
        self.job.note_step(self, self.now - began)

    def _save(self):
        super()._save()
        self.job.note_commit(self)

    def _read(self):
        return self.training.state.step, self.training.state.weights.tobytes()


class TrainingSimulation(CommitSimulation):
    _worker_type, _calm_steps_needed = Trainer, _CALM_STEPS

    def __init__(self, seed):
        super().__init__(seed, "replicated")
        self.commit_rate = self.choices.choice([0.05, 0.2])
        self._fault_rate, self._faults = self._fault_rate / 4, self._faults + 2
        self.flips = self.findings = 0
        # The ranks that have yet to learn of a flip, and those yet to commit after the rollback.
        self._unaware, self._unchecked = set(), set()
        self._durations = deque(maxlen=24)

    def slowdown(self):
        """Of the last steps beside the ideal, if some rank is slow."""
        speeds = [1 / each.slowness for each in self.workers]
        ideal = _BATCH * _SAMPLE_SECONDS / sum(speeds)
        return np.median(self._durations) / ideal if len(set(speeds)) > 1 else None

    def note_step(self, worker, seconds):
        state = worker.training.state
        if not self._unaware:
            assert np.array_equal(state.weights, _undisturbed(state.step)), "the weights are wrong"
        self._durations.append(seconds)
        super().note_step(state.step, state.weights.tobytes())
        self._calm_steps *= not self._unaware

    def note_finding(self, worker):
        assert worker in self._unaware, "a difference was found where there is none"
        self._unaware.remove(worker)
        self.findings += not self._unaware

    def note_commit(self, worker):
        assert not self._unaware, "damaged weights were committed"
        self._unchecked.discard(worker)

    def check_resumed(self, worker, resumed):
        step, weights = resumed
        assert weights == _undisturbed(step).tobytes(), "the ranks resumed to wrong weights"
        self._history.add(resumed)
        self._finished *= not self._unchecked  # The steps since the commit had to go.
        super().check_resumed(worker, resumed)

    def _suffer(self):
        """If a damaged rank died before the check, nothing would be left to tell of it."""
        kind = self.choices.choice(["slow", "flip", "flip", "other", "other"])
        if kind == "slow" and self.workers:
            worker = self.choices.choice(self.workers)
            worker.slowness = _SLOWNESS if worker.slowness == 1 else 1
        elif kind == "flip":
            self._flip()
        elif not self._unaware:
            super()._suffer()

    def _flip(self):
        victims = [each for each in self.workers if each.is_in_step]
        is_whole = not self._generation.has_aborted and len(victims) == len(self.workers) > 1
        if not is_whole or self._unchecked:
            self._faults += self.chance(0.8)  # Later, perhaps.
        elif self.flips < _MOST_FLIPS:
            weights = self.choices.choice(victims).training.state.weights
            weights[self.choices.randrange(_WEIGHTS)] ^= 1 << self.choices.randrange(63)
            self.flips += 1
            self._unaware, self._unchecked = set(self.workers), set(self.workers)

    def _form(self):
        dealer._count_generation()
        now = max((each.now for each in self.workers), default=0)
        is_formed = super()._form()
        for worker in self.workers:
            worker.now = now
        if self._unchecked:
            self._unchecked = set(self.workers)
        return is_formed


class _OwnView:
    """In place of the `session` and `time` modules, for the rank that is running."""

    queue = property(lambda self: self)
    _worker = property(lambda _: greenlet.getcurrent().worker)

    def rank(self):
        return self._worker.group.rank()

    def size(self):
        return self._worker.group.size()

    def perf_counter(self):
        return self._worker.now

    def waited(self):
        return self._worker.waited

    def report_share(self, fraction):
        pass

    def allreduce(self, votes, into, *_):
        into[:] = self._worker.combine(votes, np.max, "shares")


def plug_in_training(monkeypatch):
    for module, name in itertools.product((dealer, work_clock), ("session", "time")):
        monkeypatch.setattr(module, name, _OwnView())
    monkeypatch.setattr(replicas, "_TIME_SHARE", 1e9)  # Or the clock would decide what is checked.
    monkeypatch.setattr(Values, "replicas", lambda self: {"weights": self.owner.weights})
    monkeypatch.setattr(Values, "trained", lambda _: {"weights"})
