"""The daemons' sockets: one from each node to the hub."""

import logging
from collections.abc import Iterator

import zmq

from shoal.runtime.control import sockets
from shoal.runtime.control.messages import Contact
from shoal.runtime.control.wire import Decoder, ProtocolError, encode
from shoal.runtime.network.messages import Envelope, Letter

logger = logging.getLogger(__name__)

HUB = 0


class Star:
    """Outlasts generations. After `connect`, only the current bridge's thread may use it."""

    def __init__(self, node: int, loopback: bool) -> None:
        self._node = node
        self._keys = zmq.curve_keypair()
        self.public_key = self._keys[0]
        self._context = zmq.Context()
        self._decoder = Decoder[Envelope](Envelope)
        self._early: list[tuple[int, Envelope]] = []
        self._connected = False
        self.socket = self._context.socket(zmq.ROUTER if node == HUB else zmq.DEALER)
        self.port = 0
        if node == HUB:
            self._doorkeeper = sockets.Doorkeeper(self._context)
            self.port = sockets.listen(self.socket, self._keys[1], loopback)

    def admit(self, contacts: list[Contact]) -> None:
        if self._node == HUB:
            self._doorkeeper.keys = {contact.public_key for contact in contacts}

    def connect(self, hub: Contact, address: str) -> None:
        if self._node != HUB and not self._connected:
            sockets.connect(self.socket, self._node, self._keys, hub, address)
            self._connected = True

    def send(self, nodes: list[int], generation: int, letter: Letter) -> None:
        """The hub's letter is lost unless it has heard from that node."""
        frame = encode(Envelope(generation, letter))
        for node in nodes:
            if self._node == HUB:
                self.socket.send(b"%d" % node, zmq.SNDMORE)
            self.socket.send(frame)

    def receive(self, generation: int) -> Iterator[tuple[int, Letter]]:
        """What has arrived. Letters of an older generation are dropped, and of a newer one kept."""
        early, self._early = self._early, []
        for node, envelope in [*early, *self._arrivals()]:
            if envelope.generation == generation:
                yield node, envelope.letter
            elif envelope.generation > generation:
                self._early.append((node, envelope))

    def close(self) -> None:
        """Waits briefly for what is still to be sent."""
        if self._node == HUB:
            self._doorkeeper.stop()
        self.socket.close(linger=1000)
        self._context.term()

    def _arrivals(self) -> Iterator[tuple[int, Envelope]]:
        while self.socket.poll(0):
            frames = self.socket.recv_multipart()
            try:
                sender, frame = frames if self._node == HUB else (b"%d" % HUB, *frames)
                yield int(sender), self._decoder.decode(frame)
            except (ProtocolError, ValueError) as error:
                logger.warning("shoal: ignored a message from another daemon: %s", error)
