"""`shoal drain` and `shoal resize`, which reach a job on this machine that belongs to this user."""

import argparse
import asyncio
import contextlib
import os
import re
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path

from shoal.launcher.options import values
from shoal.runtime.control.messages import Outcome
from shoal.runtime.control.wire import Decoder, Message, ProtocolError, encode
from shoal.runtime.daemon.clients import is_own_user

# A drain takes one step, or as long as a replacement needs to start.
_PATIENCE = 120.0


class Drain(Message, frozen=True):
    host: str


class Resize(Message, frozen=True):
    size: int


Command = Drain | Resize


def _address(pid: object) -> str:
    return f"shoal-job-{os.geteuid()}-{pid}"


async def serve(obey: Callable[[Command], Awaitable[Outcome]]) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        decoder = Decoder[Command](Command)
        ended = (ConnectionError, ProtocolError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while is_own_user(writer.get_extra_info("socket")) and (
                data := await reader.read(4096)
            ):
                for command in decoder.feed(data):
                    writer.write(encode(await obey(command)))

    # The suffix tells apart containers that share a network, in each of which this is process 1.
    address = f"\0{_address(os.getpid())}-{os.urandom(4).hex()}"
    with contextlib.closing(await asyncio.start_unix_server(answer, address)):
        await asyncio.Event().wait()


def add_drain_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", help="as it was listed, or the hostname of a node that joined")
    _add_job(parser)


def add_resize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("size", type=values.positive_integer, help="the number of ranks")
    _add_job(parser)


def _add_job(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--job",
        type=values.positive_integer,
        metavar="PID",
        help="the process id of its launch or coordinator (default: the only one)",
    )


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = Drain(arguments.host) if "host" in arguments else Resize(arguments.size)
    pattern = rf"@({_address(arguments.job or '[0-9]+')}-\w+)$"
    jobs = sorted(
        set(re.findall(pattern, Path("/proc/net/unix").read_text("latin-1"), re.MULTILINE))
    )
    if len(jobs) > 1:
        pids = ", ".join(job.split("-")[3] for job in jobs)
        parser.error(f"several elastic jobs are running; choose one of {pids} with --job")
    outcome = _ask(jobs[0], command) if jobs else Outcome(1, "no such elastic job is running here")
    print(f"shoal: {outcome.reason}", file=sys.stderr if outcome.status else sys.stdout)
    return outcome.status


def _ask(address: str, command: Command) -> Outcome:
    decoder = Decoder[Outcome](Outcome)
    with socket.socket(socket.AF_UNIX) as job:
        job.settimeout(_PATIENCE)
        try:
            job.connect("\0" + address)
            if not is_own_user(job):
                return Outcome(1, "that job belongs to another user")
            job.sendall(encode(command))
            while data := job.recv(4096):
                for outcome in decoder.feed(data):
                    return outcome
        except TimeoutError:
            return Outcome(1, f"not done after {_PATIENCE:g} s; the job is still working on it")
        except ProtocolError as error:
            return Outcome(1, str(error))
        except ConnectionError:
            pass
    return Outcome(1, "the job ended before it answered")
