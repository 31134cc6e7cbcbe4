"""Resumes from snapshot_objects, which an earlier release wrote with this script and "write".

Its values are whole objects, so their pickles name Shoal's modules as they were called then.
"""

import sys

import torch

import shoal.torch as hvd
from shoal.torch import elastic, ps

hvd.init()
values = dict.fromkeys(["model", "table", "samplers", "process_sets", "others"])
if "write" in sys.argv:
    model = torch.nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[2.0, 3.0]])
    hvd.DistributedAdaptWithCombineOptimizer(torch.optim.SGD(model.parameters(), 1), model)
    table = ps.Embedding(2, "stored", init_range=0)
    samplers = [elastic.GlobalBatchSampler(range(6), 2), elastic.ElasticSampler(range(6))]
    for sampler in samplers:
        sampler.epoch = 3
    values = {
        "model": model,
        "table": table,
        "samplers": samplers,
        "process_sets": [hvd.ProcessSet([0, 2]), hvd.global_process_set],
        "others": [hvd.Compression.fp16, hvd.RingGraph, hvd.size, hvd.PeerLost("gone")],
    }
    torch.save(values, "state/saved.pt")


def check(model, table, samplers, process_sets, others):
    assert model(torch.ones(2)).tolist() == [5.0]
    assert table(torch.tensor([7])).tolist() == [[0.0, 0.0]]
    assert [(type(each), each.epoch) for each in samplers] == [
        (elastic.GlobalBatchSampler, 3),
        (elastic.ElasticSampler, 3),
    ]
    assert (type(process_sets[0]), process_sets[0].ranks) == (hvd.ProcessSet, [0, 2])
    assert process_sets[1] is hvd.global_process_set or "write" in sys.argv
    assert others[0].compress(torch.ones(1))[0].dtype == torch.float16
    assert others[1:3] == [hvd.RingGraph, hvd.size]
    assert (type(others[3]), str(others[3])) == (hvd.PeerLost, "gone")
    print("whole")


check(**torch.load("state/saved.pt", weights_only=False))
elastic.run(lambda state: check(*(getattr(state, name) for name in values)))(
    elastic.ObjectState(**values)
)
