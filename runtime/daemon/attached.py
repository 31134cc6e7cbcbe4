"""A daemon that a worker started, under another launcher. It serves one generation.

There is no coordinator. That worker passes the start-up messages between this daemon's standard
streams and the other nodes.
"""

import asyncio
import contextlib
import os
import sys

from shoal.runtime._core import AbortCause
from shoal.runtime.base import failures
from shoal.runtime.daemon.services import Event, NodeServices
from shoal.runtime.daemon.standard_input import read_message, run_daemon
from shoal.runtime.protocol import control, stdio
from shoal.runtime.protocol.control import Bootstrap
from shoal.runtime.protocol.wire import Message, encode
from shoal.runtime.storage.store import UNSAVED

# Once this node's generation has ended, the others get this many seconds to finish with it.
FAREWELL_LIMIT = 15.0
_LOOK_INTERVAL = 0.02


class AttachedDaemon:
    def __init__(self, bootstrap: Bootstrap) -> None:
        self._bootstrap = bootstrap
        self._node = NodeServices(bootstrap, self._on_event)
        self._joined = asyncio.Semaphore(0)

    async def run(self) -> bool:
        """Returns whether the last commit was saved, if it was to be."""
        store = self._node.commits.store
        await asyncio.to_thread(store.check)
        _write(await self._node.register())
        prepare = await asyncio.to_thread(read_message, control.Prepare)
        _write(control.Ready(await self._node.prepare(prepare), free_port=0))
        start = await asyncio.to_thread(read_message, control.Start)
        self._node.start(start.table, start.addresses)
        try:
            async with asyncio.timeout(self._bootstrap.settings.start_timeout):
                for _ in start.table.nodes[self._bootstrap.node]:
                    await self._joined.acquire()
        except TimeoutError:
            raise OSError("not all of this node's ranks reached their daemon") from None
        current = self._node.form(control.Generation(1, start.table), self._bootstrap.node)
        watching = failures.in_background(self._node.watch_for_stalls())
        await current.wait_for_abort()
        store.hurry()  # Whoever started the workers may kill what is left, or start them again.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._bootstrap.settings.elastic_timeout):
                while current.is_p2p_needed():
                    await asyncio.sleep(_LOOK_INTERVAL)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(current.dismissed.wait(), FAREWELL_LIMIT)
        watching.cancel()
        is_saved = await asyncio.to_thread(store.flush, self._bootstrap.settings.elastic_timeout)
        self._node.close()
        return is_saved

    def _on_event(self, event: Event) -> None:
        match event:
            case control.RegisterWorker():
                self._joined.release()
            case stdio.Notice(text, level) if level >= self._bootstrap.settings.log_level:
                print("shoal:", text, file=sys.stderr)
            case control.Stalled(description):
                print("shoal:", description, file=sys.stderr)
                self._node.abort(AbortCause.STALLED)


def serve_attached() -> int:
    is_saved = True

    async def main(bootstrap: Bootstrap) -> None:
        nonlocal is_saved
        failure = asyncio.create_task(failures.raise_the_first())
        work = asyncio.create_task(AttachedDaemon(bootstrap).run())
        await asyncio.wait([failure, work], return_when=asyncio.FIRST_COMPLETED)
        if failure.done():  # The workers see its end, and fail too.
            raise OSError(f"shoal: {bootstrap.host}: its daemon failed: {failure.exception()}")
        is_saved = work.result()

    return run_daemon(main) or (0 if is_saved else UNSAVED)


def _write(message: Message) -> None:
    with os.fdopen(1, "wb", closefd=False) as output:
        output.write(encode(message))
