"""Messages between two ends whose connection may break at any moment."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from shoal.runtime.protocol.control import RegisterWorker
from shoal.runtime.transport.delivery import Delivery


class Pair:
    def __init__(self):
        self.now, self.complaints = 1.0, []
        self.wires = deque(), deque()
        self.sent, self.received = ([], []), ([], [])
        self.ends = [Delivery(RegisterWorker, self.transmit) for _ in range(2)]
        for node, end in enumerate(self.ends):
            end.begin(1, node, lambda *complaint: self.complaints.append(complaint))

    def transmit(self, node, route, frame):
        self.wires[node].append((route, frame))

    def send(self, node):
        self.sent[node].append(RegisterWorker(len(self.sent[node])))
        self.ends[node].send([1 - node], self.sent[node][-1], self.now)

    def arrive(self, node):
        frames = [self.wires[node].popleft()] if self.wires[node] else []
        self.received[node].extend(each for _, each in self.ends[node].receive(frames, self.now))

    def reset(self, node):
        self.wires[node].clear()

    def lose_one(self, node):
        if self.wires[node]:
            self.wires[node].popleft()

    def wait(self, _=None):
        self.now += 0.25
        for end in self.ends:
            end.probe(self.now)

    def settle(self):
        for _ in range(20):
            self.wait()
            while any(self.wires):
                self.arrive(0)
                self.arrive(1)


STEPS = [Pair.send, Pair.send, Pair.arrive, Pair.arrive, Pair.reset, Pair.lose_one, Pair.wait]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 1)), max_size=200))
def test_each_message_arrives_once_and_in_order_and_then_all_is_quiet(steps):
    pair = Pair()
    for step, node in steps:
        step(pair, node)
    pair.settle()
    assert pair.received == pair.sent[::-1]
    assert [end.deadline for end in pair.ends] == [None, None]


def copies(pair):
    return sum(b"RegisterWorker" in frame for _, frame in pair.wires[1])


def test_a_slow_link_gets_nothing_twice_and_a_broken_one_gets_it_once_more():
    pair = Pair()
    pair.send(0)
    for _ in range(20):
        pair.wait()
    assert (copies(pair), len(pair.wires[1]) > 5) == (1, True)
    pair.lose_one(1)
    for node in (1, 0):
        while pair.wires[node]:
            pair.arrive(node)
    assert copies(pair) == 1
    pair.settle()
    assert pair.received[1] == [RegisterWorker(0)]


def test_a_peer_that_does_not_answer_is_named_now_and_then():
    pair = Pair()
    pair.send(0)
    while pair.now < 100:
        pair.wait()
    assert [(node, round(seconds, -1)) for node, seconds in pair.complaints] == [(1, 10), (1, 70)]
