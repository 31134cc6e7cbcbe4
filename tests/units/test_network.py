"""The control channel's guards, and the logic of moving data between nodes."""

import asyncio
import contextlib
import os
import struct

import msgspec
import numpy as np
import zmq
import zmq.asyncio
from hypothesis import given
from hypothesis import strategies as st

from shoal.runtime import _core
from shoal.runtime.base.doorbell import Doorbell
from shoal.runtime.base.ranks import RankTable
from shoal.runtime.base.settings import Settings
from shoal.runtime.collectives.exchange import EXCHANGE_BYTES, Item, Transfer, rounds
from shoal.runtime.collectives.hub import Hub
from shoal.runtime.daemon.peers import Peers
from shoal.runtime.protocol import collectives, wire
from shoal.runtime.protocol.control import Bootstrap, Order, RegisterWorker, Report
from shoal.runtime.protocol.requests import Set
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.transport import sockets
from shoal.runtime.transport.channel import CoordinatorChannel, DaemonChannel
from shoal.runtime.transport.mesh import Endpoint

GOOD = wire.encode(RegisterWorker(1))
REFUSED = {
    "malformed": (GOOD[:8] + b"\xc1" * (len(GOOD) - 8), "malformed"),
    "not a report": (wire.encode(Set("a", b"", 1)), "malformed"),
    "cut short": (GOOD[:-2], "cut short"),
    "newer": (GOOD[:2] + struct.pack("!H", 99) + GOOD[4:], "protocol version 99"),
}


async def send_and_be_dropped(server, keys, frame):
    """Returns once the server has ended the connection."""
    with (
        zmq.asyncio.Context() as context,
        context.socket(zmq.DEALER) as stranger,
        stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor,
    ):
        if keys:
            sockets.connect(stranger, keys, server.public_key, "127.0.0.1", server.port)
        else:
            stranger.linger = 0
            stranger.connect(f"tcp://127.0.0.1:{server.port}")
        stranger.send(frame)
        await asyncio.wait_for(monitor.recv_multipart(), 30)
        stranger.disable_monitor()


def test_the_coordinator_refuses_strangers_and_bad_messages_and_goes_on(caplog):
    async def scenario():
        channel = CoordinatorChannel(Report)
        credentials = await channel.open(loopback=True)
        first = asyncio.ensure_future(channel.receive())
        keys = (credentials.public_key, credentials.secret_key)
        await send_and_be_dropped(credentials.coordinator, None, GOOD)
        await send_and_be_dropped(credentials.coordinator, zmq.curve_keypair(), GOOD)
        await send_and_be_dropped(credentials.coordinator, keys, bytes(2 * wire.MAX_MESSAGE_BYTES))
        daemon = DaemonChannel(Order, 0)
        await daemon.connect(credentials)
        for frame, _ in REFUSED.values():
            await daemon._socket.send(frame)
        daemon.send(RegisterWorker(5))
        assert await asyncio.wait_for(first, 30) == (0, RegisterWorker(5))
        daemon.close()
        channel.close()

    asyncio.run(scenario())
    for record, (_, reason) in zip(caplog.records, REFUSED.values(), strict=True):
        assert reason in record.getMessage()


def test_the_hub_admits_only_its_nodes_and_keeps_generations_apart():
    async def scenario():
        hub, node = (
            Peers(Bootstrap(n, 2, Settings(), True), InMemoryCheckpoints(0, False))
            for n in range(2)
        )
        contacts = [await each.open() for each in (hub, node)]
        await hub.probe(contacts)
        forged = wire.encode(Set("forged", b"", 2))
        for port in (hub.tree.port, hub.state_transfer.port):
            server = msgspec.structs.replace(contacts[0], port=port)
            await send_and_be_dropped(server, zmq.curve_keypair(), forged)
        endpoints = [Endpoint("127.0.0.1", 0, each.port, each.public_key, "") for each in contacts]
        bell = Doorbell()

        @contextlib.contextmanager
        def relay(peers, generation):
            number, doorbell = int(peers is node), Doorbell()
            segment = _core.create_segment([number], 2, 1, 0, EXCHANGE_BYTES)
            zmq_parts = peers.tree.connect(number, endpoints)
            bells = doorbell.descriptor, bell.descriptor
            made = _core.Relay(segment, zmq_parts, generation, number, 2, 0, ("a", "b"), bells)
            yield made
            peers.tree.early = made.stop()
            os.close(segment)
            doorbell.close()

        async def first_events(listener):
            async with asyncio.timeout(30):
                while not (events := listener.take_events()):
                    await asyncio.sleep(0.01)
            return events

        with relay(hub, 2) as listener:
            for generation in (1, 3, 2):
                with relay(node, generation) as sender:
                    sender.tell(b"%d" % generation, False)
            assert await first_events(listener) == [(0, 1, b"2")]
        with relay(hub, 3) as listener:
            assert await first_events(listener) == [(0, 1, b"3")]
            node.tree._client[1].send(b"nonsense")
            ((_, _, text),) = await first_events(listener)
            assert b"a different version of Shoal" in text
        for each in (hub, node, bell):
            each.close()

    asyncio.run(scenario())


@given(
    st.integers(2, 4).flatmap(
        lambda nodes: st.lists(
            st.lists(st.integers(0, 700), min_size=nodes, max_size=nodes), min_size=1, max_size=5
        )
    )
)
def test_rounds_bring_every_byte_to_its_place(sizes):
    nodes, random = range(len(sizes[0])), np.random.default_rng(0)
    data = [[random.bytes(size) for size in item] for item in sizes]
    transfer = Transfer([Item(item, 0) for item in sizes], "uint8", None)
    results = [bytearray(sum(item)) for item in sizes]
    for views in zip(*(rounds(transfer, node, slot_bytes=512) for node in nodes), strict=True):
        slot = bytearray(512)
        for node, view in enumerate(views):
            assert (view.width, view.deliveries) == (views[0].width, views[0].deliveries)
            for item, offset, size, in_slot in view.contributions:
                assert in_slot // view.width == view.senders.index(node)
                slot[in_slot : in_slot + size] = data[item][node][offset : offset + size]
        assert len(slot) == 512 >= views[0].width * len(views[0].senders)
        for item, offset, size, in_slot in views[0].deliveries:
            results[item][offset : offset + size] = slot[in_slot : in_slot + size]
    assert results == [b"".join(item) for item in data]


def test_the_hub_sees_one_wait_for_as_long_as_a_request_lacks_some_rank():
    hub, key = Hub(RankTable.filling([1, 2, 1]), print), b"k" * 16

    def report(node, identity, missing):
        hub.handle(node, collectives.Waiting([collectives.Stall(identity, key, "z", missing)]))
        return [(stall.identity, stall.missing) for stall in hub.stalls([])]

    ((first, missing),) = report(2, 7, [])
    assert missing == [0, 1, 2]
    assert report(1, 8, [2]) == [(first, [0, 2])]
    assert report(1, 9, []) == [(first, [0])]
    assert hub.stalls([collectives.Stall(1, key, "z", [])]) == []
    assert report(2, 10, [])[0][0] != first
