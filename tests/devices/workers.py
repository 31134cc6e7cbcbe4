"""What the workers of scripts/gpu-check and of these tests have in common."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

IS_SIMULATED = bool(os.environ.get("SIMULATED_GPU"))
# Rows in a step, which up to four ranks divide evenly.
BATCH = 12


def start():
    """Returns this rank's GPU, and the options from the command line."""
    if IS_SIMULATED:
        from devices import simulated

        simulated.install()
    options, gpus = json.loads(sys.argv[1]), torch.cuda.device_count()
    if options["ranks"] > gpus:  # NCCL refuses two ranks of one host on one GPU.
        os.environ["NCCL_HOSTID"] = f"gpu-check-{os.getpid()}"
    # Logical nodes have one rank each, and share the machine's GPUs.
    _, is_logical, node = os.environ.get("HOROVOD_HOSTNAME", "").partition("127.0.0.")
    seat = int(node) - 1 if is_logical else int(os.environ["LOCAL_RANK"])
    gpu = torch.device("cuda", seat % gpus)
    if options.get("sets_device", True):
        torch.cuda.set_device(gpu)
    return gpu, options


def report(kind, **facts):
    with open("reports", "a") as file:
        file.write(json.dumps({"kind": kind, **facts}) + "\n")


def note_kill():
    Path("killed").write_text(repr(time.time()))


def report_recovery(name):
    """Call this on one rank, when the first step after a kill has ended on the GPU."""
    if (note := Path("killed")).exists():
        report("figure", name=name, value=time.time() - float(note.read_text()))
        note.unlink()


def stall(gpu, seconds):
    """Keeps its current stream busy for about so long."""
    with torch.cuda.device(gpu):
        torch.cuda._sleep(int(seconds * 2e9))


def other_gpus_in_use(gpu):
    others = set(range(torch.cuda.device_count())) - {gpu.index}
    return sorted(filter(torch._C._cuda_hasPrimaryContext, others))


def build(device, width=32, dtype=torch.float64):
    torch.manual_seed(0)
    layers = nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return nn.Sequential(*layers).to(device, dtype)


def shard(model):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cuda", (torch.distributed.get_world_size(),))
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def rows(step, device, rank=0, size=1, dtype=torch.float64):
    batch = torch.randn(BATCH, 8, generator=torch.Generator().manual_seed(step))
    return batch.chunk(size)[rank].to(device, dtype)


def loss_of(model, batch):
    return (model(batch) - batch.sum(1, keepdim=True)).square().mean()


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.001)


def trained_alone(steps, width=32, make_optimizer=adam):
    """The weights of one undisturbed process, on the host."""
    model = build("cpu", width)
    optimizer = make_optimizer(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, rows(step, "cpu")).backward()
        optimizer.step()
    return list(model.parameters())


def assert_weights(found, wanted, tolerance=1e-8):
    for one, other in zip(found, wanted, strict=True):
        whole = one.full_tensor() if hasattr(one, "full_tensor") else one
        torch.testing.assert_close(
            whole.detach().cpu().double(), other.detach(), rtol=0, atol=tolerance
        )
