"""`optimizer.logging_data()`."""

import json
import os
import pickle
import time

import pytest
import torch
from torch import nn

import shoal.torch as hvd
from shoal.common.util import env
from support.ranks import on_ranks


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rare = hvd.SyncBatchNorm(2), nn.Linear(2, 2).double()

    def forward(self, use_rare):
        time.sleep(0.004)
        hidden = self.norm(torch.randn(3, 2))
        output = (self.rare(hidden.double()) if use_rare else hidden).sum()
        if hidden.requires_grad:
            hidden.register_hook(lambda _: time.sleep(0.002))
        return output


@on_ranks(2, "1+1")
def test_what_an_optimizer_knows_of_itself():
    model = Branching()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0), compression=hvd.Compression.fp16
    )
    with env(
        NCCL_DEBUG="INFO", SHOAL_API_KEY="hidden", SHOAL_STATE_DIR="s3://me:hidden@b/r?t=hidden"
    ):
        made = optimizer.logging_data()
    assert made.items() >= {
        "module_name": "Branching",
        "world_size": 2,
        "devices": ["cpu"],
        "num_parameters": 10,
        "total_parameter_size_bytes": 64,
        "dtypes": ["float32", "float64"],
        "bucket_sizes": [48, 16],
        "bucket_indices": [[3, 2], [1, 0]],
        "compression": "float16",
        "has_sync_bn": True,
        "engine": "shared memory" + " and gloo" * (hvd.machine_size() - 1),
        "avg_forward_compute_time": None,
        "join_uneven_inputs": False,
    }.items()  # fmt: skip
    assert (
        made["environment"].items() >= {"NCCL_DEBUG": "INFO", "SHOAL_STATE_DIR": "s3://b/r"}.items()
    )
    assert "hidden" not in json.dumps(made)
    assert os.environ["SHOAL_DAEMON"] not in json.dumps(made)

    def train(steps, use_rare):
        for _ in range(steps):
            optimizer.zero_grad()
            model(use_rare).backward()
            optimizer.step()
        return optimizer.logging_data()

    steady = train(4, True)
    pickle.dumps(model)
    assert (steady["unused_parameters"], steady["can_set_static_graph"]) == ([], True)
    assert steady["avg_forward_compute_time"] >= 4e6
    assert (
        steady["avg_backward_compute_time"]
        >= steady["avg_backward_compute_comm_overlap_time"]
        >= 2e6
    )
    assert steady["avg_backward_comm_time"] >= steady["avg_backward_compute_comm_overlap_time"]
    hvd.join()
    later = train(10, False)
    assert (later["iteration"], later["sampled_iterations"], model._forward_hooks) == (15, 10, {})
    assert (len(later["unused_parameters"]), later["can_set_static_graph"]) == (2, False)
    assert later["join_uneven_inputs"]
    optimizer._strategy.op = hvd.rank()
    with pytest.raises(hvd.MismatchError):
        train(1, True)
    failed = optimizer.logging_data()
    assert (failed["error"][:13], failed["error_iteration"]) == ("MismatchError", 15)


def test_debug_prints_it(jobs):
    source = """
        import torch, shoal.torch as hvd
        hvd.init()
        model = torch.nn.Linear(1, 1)
        hvd.ShardedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters())
    """
    job = jobs.start("python", jobs.script(source), env={"SHOAL_LOG_LEVEL": "debug"}).succeed()
    printed = json.loads(job.stderr.partition("as it was made: ")[2])
    assert (printed["module_name"], printed["bucket_indices"]) == ("Linear", [[0, 1]])
