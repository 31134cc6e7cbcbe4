"""Coordinate an elastic job whose nodes start themselves, with `launch --join`."""

import argparse
import asyncio
import contextlib
import dataclasses
import hashlib
import logging
import os
import signal
import sys
import time
from typing import Any

import zmq

from shoal.launcher.elastic import key_file
from shoal.launcher.elastic.steering import Steering
from shoal.launcher.options import elastic_flags, flags, values, watch_flags
from shoal.launcher.options.actions import sets_variable
from shoal.runtime.control.coordinator import Signalled
from shoal.runtime.control.ranks import MAX_NODES
from shoal.runtime.control.settings import Settings, read_settings
from shoal.runtime.control.sockets import Keys
from shoal.runtime.control.stdio import Notice
from shoal.runtime.elastic.events import Limits
from shoal.runtime.elastic.messages import UNFINISHED
from shoal.runtime.machine import allow_descriptors

_LAST_WORDS_MS = 1000


class _BegunNote:
    """An empty file, named after the job's key. Nodes that are cut off cannot say as much."""

    def __init__(self, location: str, public_key: bytes) -> None:
        import fsspec

        try:
            self._files, root = fsspec.url_to_fs(location)
            self._files.makedirs(root, exist_ok=True)
            self._path = f"{root}/begun-{hashlib.sha256(public_key).hexdigest()[:16]}"
            self.is_there = self._files.exists(self._path)
        except Exception as error:  # Storage libraries raise whatever they like.
            raise ValueError(f"cannot use --state-dir {location}: {error}") from None

    def write(self) -> None:
        try:
            self._files.pipe_file(self._path, b"")
        except Exception as error:
            _say(Notice(f"cannot write {self._path}: {error}"))

    def remove(self) -> None:
        with contextlib.suppress(Exception):
            self._files.rm(self._path)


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
    watch_flags.add_flags(parser)
    parser.add_argument(
        "--state-dir",
        action=sets_variable("STATE_DIR"),
        metavar="PATH",
        help="a folder or fsspec URL in which to note that the job has begun, for a restart",
    )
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
    note = _BegunNote(settings.state_dir, keys[0][0]) if settings.state_dir else None
    limits = dataclasses.replace(limits, has_begun=bool(note and note.is_there))
    steering = Steering(
        limits, settings, int(time.time()), _say, watch_flags.watch_spec(arguments, [])
    )
    steering.before_first_generation = note.write if note else None
    try:
        steering.channel.listen(keys[0][1], keys[1][0], arguments.loopback, arguments.port)
    except zmq.ZMQError as error:
        steering.channel.close()
        raise ValueError(f"cannot listen on port {arguments.port}: {error.strerror}") from None
    _say(Notice(f"listening on port {arguments.port}", logging.INFO))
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
        _say(Notice(f"{outcome.reason or 'the job has finished'}\n{words}".strip()))
        if note and status == 0:
            note.remove()
        loop.add_signal_handler(signal.SIGINT, running.cancel)
        await asyncio.wait([running], timeout=0.1 if status else max(0.1, arguments.linger))
    running.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await running
    steering.channel.close(_LAST_WORDS_MS)
    return status


def _say(notice: Notice) -> None:
    print("shoal:", notice.text, file=sys.stderr, flush=True)
