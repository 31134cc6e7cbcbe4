"""A daemon's first instructions arrive on its standard input."""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from shoal.runtime.base.failures import DaemonFailure
from shoal.runtime.protocol.control import Bootstrap, Prepare, Start
from shoal.runtime.protocol.stdio import Answer, Signal
from shoal.runtime.protocol.wire import Decoder, ProtocolError

M = TypeVar("M")


_Incoming = Bootstrap | Prepare | Start | Signal | Answer
# One for the whole stream, since a read may end in the middle of a message.
decoder = Decoder[_Incoming](_Incoming)


def read_message(expected: type[M]) -> M:
    """Waits for one message. Signals that come with it are dropped, as there are no workers yet."""
    while data := os.read(0, 1 << 16):
        for message in decoder.feed(data):
            if isinstance(message, expected):
                return message
    raise ProtocolError("whoever started the daemon has gone")


def run_daemon(main: Callable[[Bootstrap], Coroutine[Any, Any, None]]) -> int:
    """Returns the exit status. The causes that a user can mend are printed without a traceback."""
    try:
        # Not asyncio.run, which would wait for threads that are stuck in a name lookup or a read.
        asyncio.new_event_loop().run_until_complete(main(read_message(Bootstrap)))
    except (ProtocolError, OSError, DaemonFailure) as error:
        print(error, file=sys.stderr)
        return 1
    return 0
