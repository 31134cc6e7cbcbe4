"""Coordinate an elastic job whose nodes start themselves, with `launch --join`."""

import argparse
import asyncio
import contextlib
import dataclasses
import os
import signal
import threading
import time
from typing import Any

import zmq

from shoal.launcher.base import values
from shoal.launcher.cli.options import elastic_flags, flags, watch_flags
from shoal.launcher.cli.options.notices import say
from shoal.launcher.jobs import key_file
from shoal.launcher.jobs.steering import Steering
from shoal.runtime.base.machine import allow_descriptors
from shoal.runtime.base.ranks import MAX_NODES
from shoal.runtime.base.settings import Settings, read_settings
from shoal.runtime.membership.events import Limits
from shoal.runtime.membership.fixed_coordinator import Signalled
from shoal.runtime.protocol.elastic import UNFINISHED
from shoal.runtime.storage.directory import Directory
from shoal.runtime.storage.files import reason_for
from shoal.runtime.transport.sockets import Keys

_LAST_WORDS_MS = 1000
_WRITING_WAIT = 0.5


class _BegunNote:
    """An empty file, named after the job's key. Nodes that are cut off cannot say as much."""

    def __init__(self, settings: Settings, public_key: bytes) -> None:
        directory = Directory(settings, say)
        name = f"begun-{key_file.fingerprint(public_key)}"
        try:
            directory.check()
            self._storage, self._place = directory.snapshots.storage, directory.name
            self.is_there = name in self._storage.names(self._storage.root)
        except OSError as error:
            raise ValueError(str(error)) from None
        self._path = f"{self._storage.root.rstrip('/')}/{name}"
        self._writer = threading.Thread(target=self._write_until_done, daemon=True)
        self._is_over = threading.Event()

    def write(self) -> None:
        """Waits only briefly, since the coordinator hears no heartbeats meanwhile."""
        self._writer.start()
        self._writer.join(_WRITING_WAIT)

    def remove(self) -> None:
        self._is_over.set()
        if self._writer.is_alive():
            self._writer.join()
        try:
            self._storage.remove(self._path)
        except Exception as error:  # Storage libraries raise whatever they like.
            say(f"cannot remove {self._path}: {reason_for(error)}")

    def _write_until_done(self) -> None:
        pause = 0.0
        while not self._is_over.wait(pause):
            try:
                self._storage.write_note(self._path, b"")
                return
            except Exception as error:
                problem, pause = reason_for(error), min(2 * pause + 1, 60)
                say(f"cannot note in {self._place} that the job has begun: {problem}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(variables={})
    parser.add_argument(
        "--key-file", required=True, metavar="FILE", help="the job's secret; made if it is missing"
    )
    parser.add_argument(
        "--port",
        type=values.port,
        default=elastic_flags.DEFAULT_PORT,
        help="where to listen (default: %(default)s)",
    )
    parser.add_argument("--loopback", action="store_true", help="listen on this machine only")
    parser.add_argument(
        "-np",
        "--num-proc",
        type=values.positive_integer,
        metavar="N",
        help="the ranks needed to start (default: --min-np)",
    )
    elastic_flags.add_limits(parser)
    elastic_flags.add_max_restarts(parser)
    watch_flags.add_flags(parser)
    elastic_flags.add_state_dir(parser, "in which to note that the job has begun, for a restart")
    parser.add_argument(
        "--linger",
        type=values.non_negative,
        default=10.0,
        metavar="SECONDS",
        help="how long to go on telling nodes that the job has finished (default: %(default)g)",
    )


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        settings = read_settings(dict(os.environ) | flags.variables_of(arguments))
        start, minimum = elastic_flags.sizes(arguments.num_proc, arguments)
        maximum = arguments.max_np
        limits = Limits(
            minimum, start, maximum, maximum, arguments.reset_limit, is_open=True, is_alone=True
        )
        key_file.create_if_missing(arguments.key_file)
        keys = key_file.read_keys(arguments.key_file)
        return asyncio.run(_coordinate(limits, settings, keys, arguments))
    except ValueError as error:
        parser.error(str(error))


async def _coordinate(
    limits: Limits, settings: Settings, keys: tuple[Keys, Keys], arguments: argparse.Namespace
) -> int:
    allow_descriptors(0, MAX_NODES)
    note = _BegunNote(settings, keys[0][0]) if settings.state_dir else None
    limits = dataclasses.replace(limits, has_begun=bool(note and note.is_there))
    watch = watch_flags.watch_spec(arguments, [])
    steering = Steering(limits, settings, int(time.time()), lambda notice: say(notice.text), watch)
    steering.before_first_generation = note.write if note else None
    try:
        steering.channel.listen(keys[0][1], keys[1][0], arguments.loopback, arguments.port)
    except zmq.ZMQError as error:
        steering.channel.close()
        raise ValueError(f"cannot listen on port {arguments.port}: {error.strerror}") from None
    say(f"listening on port {arguments.port}")
    loop, running = asyncio.get_running_loop(), asyncio.create_task(steering.run())
    # A scheduler that moves the coordinator must not end the job, so only Ctrl-C does that.
    loop.add_signal_handler(signal.SIGTERM, running.cancel)
    loop.add_signal_handler(signal.SIGINT, steering.post, Signalled(signal.SIGINT))
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    either: list[asyncio.Future[Any]] = [running, steering.outcome]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    status = UNFINISHED
    if steering.outcome.done():
        outcome = steering.outcome.result()
        status, words = outcome.status, outcome.last_words.decode(errors="replace")
        say(f"{outcome.reason or 'the job has finished'}\n{words}".strip())
        if note and status == 0:
            await asyncio.to_thread(note.remove)
        loop.add_signal_handler(signal.SIGINT, running.cancel)
        await asyncio.wait([running], timeout=0.1 if status else max(0.1, arguments.linger))
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running
    steering.channel.close(_LAST_WORDS_MS)
    return status
