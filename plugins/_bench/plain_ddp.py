"""A script for torchrun, which imports nothing of Shoal: `python -m … train FOLDER`."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

_STEP_SECONDS = 0.05


def train(folder: Path) -> None:
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun's store outlasts an attempt, and has the addresses of workers that are gone.
    store, rank, size = next(dist.rendezvous("env://"))  # type: ignore[attr-defined]
    store = dist.PrefixStore(attempt, store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)

    def log(kind: str) -> None:
        event = {"kind": kind, "time": time.monotonic(), "pid": os.getpid(), "rank": rank}
        with (folder / "events").open("a") as file:
            file.write(json.dumps(event | {"generation": int(attempt) + 1}) + "\n")

    layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    if (checkpoint := folder / "checkpoint.pt").exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    log("member")
    while True:
        optimizer.zero_grad()
        model(torch.randn(32, 64)).square().mean().backward()
        optimizer.step()
        if rank == 0:
            log("step")
            draft = checkpoint.with_suffix(".new")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, draft)
            draft.replace(checkpoint)
        time.sleep(_STEP_SECONDS)


if __name__ == "__main__":
    train(Path(sys.argv[2]))
