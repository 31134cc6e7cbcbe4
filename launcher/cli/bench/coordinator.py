"""`shoal bench coordinator`: the elastic coordinator's processor time, with simulated nodes.

It includes decoding the reports and encoding the orders, but no sockets. The nodes answer at once
and all together, and the coordinator takes each round's reports as one batch.
"""

import argparse
import json
import statistics
import time

from shoal.launcher.cli.bench.runner import BenchmarkError
from shoal.runtime.base.settings import Settings
from shoal.runtime.membership import events
from shoal.runtime.membership.elastic_coordinator import ElasticCoordinator
from shoal.runtime.membership.elastic_node import ElasticNode
from shoal.runtime.membership.worker_slots import Slot
from shoal.runtime.protocol.control import Contact, Generation
from shoal.runtime.protocol.elastic import BEATS, Directive, Formation, Status
from shoal.runtime.protocol.requests import Stage
from shoal.runtime.protocol.wire import Decoder, encode

_NODE_COUNTS = (16, 128, 1024)
_SLOTS = 8
_MOST_ROUNDS = 50
_SETTINGS = Settings()
_BEAT = _SETTINGS.heartbeat_timeout / BEATS


class _Node:
    """The hands of a node whose workers do all at once."""

    is_stopping = False

    def __init__(self, id: int) -> None:
        self._contact = Contact([f"10.0.{id >> 8}.{id & 255}"], 1, b"", 2, b"", f"node{id}")
        self.member = ElasticNode(id, f"node{id}", _SLOTS, _SETTINGS, self, 0.0)
        self.slots = self.member.slots

    def report(self, now: float) -> bytes:
        self.member.tend(now)
        reached = {id: each.addresses for id, each in self.member.directive.probe.items()}
        return encode(self.member.status(self._contact, has_engine=True, reached=reached))

    def start_worker(self, slot: Slot) -> None:
        self.slots.note(Stage(slot.label, "entered"), 0)
        self.member.note_registration(slot.label)

    def begin_generation(self, generation: Generation, index: int) -> None:
        for label in self.member.ranks:
            self.slots.note(Stage(label, "synced"), generation.number)

    def abort(self, cause: object = None, rank: int = -1) -> None:
        for slot in self.slots.in_phase("member"):
            self.member.note_registration(slot.label)

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    ask_to_regroup = abort
    provide_for = take_charge = end_generation = tell = quit = _ignore
    end_worker = terminate_worker = stop_workers = _ignore


class _Job:
    def __init__(self, count: int) -> None:
        limits = events.Limits(1, count * _SLOTS, is_open=True)
        self._coordinator = ElasticCoordinator(limits, _SETTINGS, 0, 0.0)
        self._decoder = Decoder[Status](Status)
        self._now = 0.0
        self.nodes = [_Node(id) for id in range(count)]

    def run_round(self, pause: float) -> float:
        """Returns the coordinator's seconds."""
        self._now += pause
        frames = [node.report(self._now) for node in self.nodes]
        started = time.process_time()
        batch = [events.Heard(id, self._decoder.decode(each)) for id, each in enumerate(frames)]
        actions = self._coordinator.handle(batch, self._now)
        sends = [each for each in actions if isinstance(each, events.Send)]
        for order in {id(each.order): each.order for each in sends}.values():
            encode(order)
        seconds = time.process_time() - started
        for send in sends:
            if isinstance(send.order, Directive | Formation):
                self.nodes[send.node].member.hear(send.order, self._now)
        return seconds

    def form(self, size: int, pause: float) -> float:
        """Until a new generation has so many ranks."""
        seconds, before = 0.0, self.nodes[0].member.formation.number
        for _ in range(_MOST_ROUNDS):
            seconds += self.run_round(pause)
            members = sum(len(node.slots.in_phase("member")) for node in self.nodes)
            if members == size and self.nodes[0].member.formation.number > before:
                return seconds
        raise BenchmarkError(f"no generation of {size} ranks has formed")


def _measure(count: int) -> dict[str, float]:
    job = _Job(count)
    start = job.form(count * _SLOTS, _BEAT)
    beat = statistics.median(job.run_round(_BEAT) for _ in range(7))
    member = job.nodes[-1].member
    member.note_death(max(member.ranks), 0.0)
    return {"start": start, "heartbeats": beat, "fault": job.form(count * _SLOTS - 1, 0.0)}


def main(arguments: argparse.Namespace) -> int:
    figures = {}
    for count in _NODE_COUNTS:
        runs = [_measure(count) for _ in range(arguments.rounds)]
        figures[count] = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    if arguments.json:
        print(json.dumps(figures, indent=2))
        return 0
    for count, each in figures.items():
        print(
            f"{count:5} nodes of {_SLOTS} ranks: {1000 * each['start']:.1f} ms to start, "
            f"{1000 * each['fault']:.1f} ms for a fault, "
            f"{each['heartbeats'] / _BEAT:.2%} of a core for heartbeats"
        )
    return 0
