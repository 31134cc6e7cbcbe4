"""Messages as bytes. Nothing here is ever unpickled."""

import struct
from typing import Any, Generic, TypeVar

import msgspec

PROTOCOL_VERSION = 5
# Room for the largest environment that Linux lets a process have.
MAX_MESSAGE_BYTES = 16 << 20

_MARK = b"Sh"
# srun holds a task's output back until it sees a newline.
_END = b"\n"
# What a daemon writes first. Anything before it comes from a login script.
GREETING = b"\0shoal daemon\n"
_HEADER = struct.Struct("!2sHI")

M = TypeVar("M")


class Message(msgspec.Struct, frozen=True, tag=True):
    """Subclasses are tagged with their names, so that a union of them can be decoded."""


class ProtocolError(Exception):
    """The bytes are not a message that this version accepts here."""


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    if len(body) > MAX_MESSAGE_BYTES:  # ZeroMQ's reader would hang up without a word.
        raise ProtocolError(f"a message of {len(body)} bytes exceeds {MAX_MESSAGE_BYTES}")
    return b"".join([_HEADER.pack(_MARK, PROTOCOL_VERSION, len(body)), body, _END])


class Decoder(Generic[M]):
    """Decodes messages of the given type or union, from whole frames or from a byte stream."""

    def __init__(self, expected: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(expected)
        self._buffer = bytearray()

    def decode(self, frame: bytes | bytearray | memoryview) -> M:
        if len(frame) < _HEADER.size or _frame_length(frame) != len(frame):
            raise ProtocolError("the message is cut short or too long")
        try:
            return self._decoder.decode(memoryview(frame)[_HEADER.size : -len(_END)])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"the message is malformed: {error}") from None

    def feed(self, data: bytes) -> list[M]:
        """Returns the messages that `data` completes."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= _HEADER.size:
            length = _frame_length(self._buffer)
            if len(self._buffer) < length:
                break
            messages.append(self.decode(self._buffer[:length]))
            del self._buffer[:length]
        return messages


def _frame_length(start: bytes | bytearray | memoryview) -> int:
    mark, version, length = _HEADER.unpack_from(start)
    if mark != _MARK:
        raise ProtocolError("the sender does not speak Shoal's protocol")
    if version != PROTOCOL_VERSION:
        raise ProtocolError(
            f"the sender speaks protocol version {version}, not {PROTOCOL_VERSION}; "
            "install the same version of Shoal everywhere"
        )
    if length > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {length} bytes exceeds {MAX_MESSAGE_BYTES}")
    return _HEADER.size + int(length) + len(_END)
