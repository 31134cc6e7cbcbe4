"""Commands for a running job on this machine, which only its owner may give."""

import argparse
import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path

from shoal.launcher.base import values
from shoal.launcher.watch.survey import Survey
from shoal.runtime.protocol.control import JobResult
from shoal.runtime.protocol.wire import Decoder, Message, ProtocolError, encode
from shoal.runtime.transport.link import is_own_user

# A drain takes one step, or as long as a replacement needs to start.
_PATIENCE = 120.0
_ELASTIC = "_elastic"


class Drain(Message, frozen=True):
    host: str


class Resize(Message, frozen=True):
    size: int


class Look(Message, frozen=True):
    pass


Command = Drain | Resize | Look
Reply = JobResult | Survey


def _address(pid: object) -> str:
    return f"shoal-job-{os.geteuid()}-{pid}"


async def serve(obey: Callable[[Command], Awaitable[Reply]], is_elastic: bool) -> None:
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
    address = f"\0{_address(os.getpid())}-{os.urandom(4).hex()}{_ELASTIC * is_elastic}"
    with contextlib.closing(await asyncio.start_unix_server(answer, address)):
        await asyncio.Event().wait()


def add_job_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--job",
        type=values.positive_integer,
        metavar="PID",
        help="the process id of its launch or coordinator (default: the only one)",
    )


def find_job(parser: argparse.ArgumentParser, pid: int | None, only_elastic: bool = False) -> str:
    """Exits unless there is exactly one."""
    pattern = rf"@({_address(pid or '[0-9]+')}-\w+{_ELASTIC * only_elastic})$"
    jobs = sorted(
        set(re.findall(pattern, Path("/proc/net/unix").read_text("latin-1"), re.MULTILINE))
    )
    kind = "elastic job" if only_elastic else "job"
    if len(jobs) > 1:
        pids = ", ".join(job.split("-")[3] for job in jobs)
        parser.error(f"several {kind}s are running; choose one of {pids} with --job")
    if not jobs:
        parser.exit(1, f"shoal: no such {kind} is running here\n")
    return str(jobs[0])


def ask(address: str, command: Command) -> Reply:
    decoder = Decoder[Reply](Reply)
    with socket.socket(socket.AF_UNIX) as job:
        job.settimeout(_PATIENCE)
        try:
            job.connect("\0" + address)
            if not is_own_user(job):
                return JobResult(1, "that job belongs to another user")
            job.sendall(encode(command))
            while data := job.recv(4096):
                for outcome in decoder.feed(data):
                    return outcome
        except TimeoutError:
            return JobResult(1, f"not done after {_PATIENCE:g} s; the job is still working on it")
        except ProtocolError as error:
            return JobResult(1, str(error))
        except ConnectionError:
            pass
    return JobResult(1, "the job ended before it answered")
