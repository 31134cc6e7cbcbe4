"""The digits training under torchft, at its defaults: `python -m … supervise FOLDER SECONDS N`.

Each of N processes is a replica group of its own, and is started again as soon as it has died.
"""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torchft
from torch.distributed import TCPStore  # type: ignore[attr-defined]
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

from shoal._bench.digits import BATCH, Bench

_HERE = "127.0.0.1"


def supervise(folder: str, step_seconds: str, count: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    lighthouse = LighthouseServer(bind=f"{_HERE}:0", min_replicas=1)
    address = f"http://{_HERE}:{lighthouse.address().rpartition(':')[2]}"
    command = [*sys.orig_argv[: -len(sys.argv) + 1], "train", folder, step_seconds, count, address]
    replicas: dict[int, subprocess.Popen[bytes]] = {}
    try:
        while True:
            for number in range(int(count)):
                if number not in replicas or replicas[number].poll() is not None:
                    replicas[number] = subprocess.Popen([*command, str(number)])
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    finally:
        for each in replicas.values():
            each.kill()
            each.wait()


def train(folder: str, step_seconds: str, count: str, lighthouse: str, number: str) -> None:
    bench, group = Bench(Path(folder)), torchft.ProcessGroupGloo()
    parts: list[Any] = [bench.model, bench.sgd, bench.schedule]
    store = TCPStore(_HERE, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=group,
        state_dict=lambda: [part.state_dict() for part in parts],
        load_state_dict=lambda saved: [
            p.load_state_dict(s) for p, s in zip(parts, saved, strict=True)
        ],
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr=_HERE,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{number}",
        hostname=_HERE,
        checkpoint_transport=PGTransport(group, timedelta(seconds=60), torch.device("cpu")),
    )
    optimizer, logged = torchft.Optimizer(manager, bench.sgd), None
    while True:
        images, labels, _ = bench.data[torch.randint(len(bench.data), (BATCH // int(count),))]
        optimizer.zero_grad()
        time.sleep(float(step_seconds))
        bench.loss(images, labels).backward()
        # Not its DistributedDataParallel, which in 0.2.0 fails an assertion when a peer dies.
        gradients = [each.grad for each in bench.model.parameters() if each.grad is not None]
        manager.allreduce(flat := parameters_to_vector(gradients)).wait()
        vector_to_parameters(flat, gradients)
        before = manager.current_step()
        optimizer.step()
        if manager.current_step() > before and (rank := manager.participating_rank()) is not None:
            bench.schedule.step()
            where = {"generation": manager._quorum_id, "size": manager.num_participants()}
            if where["generation"] != logged:
                bench.log("member", rank=rank, **where)
                logged = where["generation"]
            if rank == 0:
                bench.log("step", step=manager.current_step(), **where)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
