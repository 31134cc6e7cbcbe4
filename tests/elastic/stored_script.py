"""Resumes from snapshot_v2, which an earlier release wrote with this script on two nodes."""

import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shoal.torch as hvd
from shoal.torch import elastic, ps

torch.distributed.init_process_group("shoal")
is_writing = "write" in sys.argv
mesh = init_device_mesh("cpu", (hvd.size(),))
model = torch.nn.ParameterDict({"dense": torch.zeros(5)})
model.table = ps.Embedding(1, "stored", init_range=0)
optimizer = hvd.ShardedOptimizer(torch.optim.Adagrad(model.parameters(), 1))
spread = distribute_tensor(torch.arange(3.0) * is_writing, mesh, [Shard(0)])
ids = torch.tensor([-1, 2, 3, 2**62])


@elastic.run
def step(state):
    optimizer.zero_grad()
    (model.dense @ torch.arange(5.0) + model.table(ids).sum()).backward()
    optimizer.step()
    sums = optimizer.consolidate_state_dict()["state"][0]["sum"]
    rows = model.table(ids).flatten().tolist()
    print(sums.tolist(), {round(each, 3) for each in rows}, state.spread.full_tensor().tolist())


step(elastic.TorchState(model, optimizer, spread=spread))
