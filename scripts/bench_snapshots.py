"""What scripts/bench-snapshots runs. It borrows the tests' server and proxy."""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import fsspec

from shoal.runtime.protocol.commits import Commit, Load
from shoal.runtime.storage.arena import SharedArena
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.shard_store import ShardStore
from shoal.runtime.storage.snapshots import Snapshots
from support.s3 import BUCKET, Proxy, Server

PIECE_BYTES = 8 << 20
SERIAL, CLIENT = "one serial stream", "the server's client, mc"


@contextlib.contextmanager
def distant(server: Server, round_trip: float) -> Iterator[int]:
    """The port of a proxy in a process of its own, where it takes no turns with the clients."""
    proxy = Proxy(server.port, round_trip)

    def serve() -> None:
        with proxy:
            multiprocessing.Event().wait()

    (process := multiprocessing.get_context("fork").Process(target=serve, daemon=True)).start()
    try:
        yield proxy.port
    finally:
        process.kill()


def write_serially(descriptor: int, size: int) -> None:
    """With s3fs's own file, hashing as it goes."""
    digest = hashlib.sha256()
    with fsspec.open(f"s3://{BUCKET}/bench/serial", "wb") as file:
        for offset in range(0, size, PIECE_BYTES):
            file.write(piece := os.pread(descriptor, min(PIECE_BYTES, size - offset), offset))
            digest.update(piece)


def read_serially(descriptor: int, size: int) -> None:
    digest = hashlib.sha256()
    with fsspec.open(f"s3://{BUCKET}/bench/serial", "rb") as file:
        for offset in range(0, size, PIECE_BYTES):
            digest.update(piece := file.read(PIECE_BYTES))
            os.pwrite(descriptor, piece, offset)


def measure(
    server: Server, port: int, size: int, rounds: int
) -> dict[tuple[str, str], list[float]]:
    """The seconds that each way took in each round."""
    checkpoints, shard_store, wish = (
        InMemoryCheckpoints(0, False),
        ShardStore(SharedArena()),
        Load(0, 1),
    )
    descriptor = checkpoints.descriptors[checkpoints.blank(size)]
    noise = random.Random(0).randbytes(PIECE_BYTES)
    for offset in range(0, size, PIECE_BYTES):
        os.pwrite(descriptor, noise[: size - offset], offset)
    memory, copy = f"/proc/{os.getpid()}/fd/{descriptor}", f"s3/{BUCKET}/bench/client"
    snapshots = Snapshots(f"s3://{BUCKET}/bench")

    def load() -> None:
        checkpoints.revert(None)  # So that it fills the same warm buffer as the serial stream.
        if not snapshots.load(checkpoints, shard_store, lambda _: None, wish):
            sys.exit("the snapshot could not be read")

    ways: dict[tuple[str, str], Callable[[], object]] = {
        ("write", "Shoal"): lambda: snapshots.write(Commit(1, 1, size, 0, 0), descriptor),
        ("write", SERIAL): lambda: write_serially(descriptor, size),
        ("write", CLIENT): lambda: server.client("cp", "--quiet", memory, copy, port=port),
        ("read", "Shoal"): load,
        ("read", SERIAL): lambda: read_serially(descriptor, size),
    }
    seconds: dict[tuple[str, str], list[float]] = {way: [] for way in ways}
    snapshots.storage.check()
    fsspec.filesystem("s3").ls(BUCKET)
    for _ in range(rounds):
        for way, run in ways.items():
            os.sync()  # Or one would wait for the disk to take what the last wrote.
            start = time.perf_counter()
            run()
            seconds[way].append(time.perf_counter() - start)
        server.client("rm", "--recursive", "--force", f"s3/{BUCKET}/bench")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-snapshots")
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--round-trip-ms", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if reason := Server.why_unavailable():
        sys.exit(reason)
    with Server() as server, distant(server, arguments.round_trip_ms / 1000) as port:
        os.environ.update(server.environment(port))
        seconds = measure(server, port, arguments.megabytes * 10**6, arguments.rounds)
    print(f"{arguments.megabytes:,} MB, through a proxy that adds {arguments.round_trip_ms:g} ms")
    for (action, name), times in seconds.items():
        median, own = statistics.median(times), statistics.median(seconds[action, "Shoal"])
        line = f"{action}, {name}: {arguments.megabytes / median:,.0f} MB/s"
        line += f" ({min(times):.2f} to {max(times):.2f} s)"
        print(line + ("" if name == "Shoal" else f"; Shoal's speed-up {median / own:.2f}"))


if __name__ == "__main__":
    main()
