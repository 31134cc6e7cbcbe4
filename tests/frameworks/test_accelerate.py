"""A loop on Accelerate, with the edit that docs/frameworks.md gives."""

import collections
import json
import re

import pytest

from support.jobs import CHECKOUT

SET_UP = """
import json, pathlib, torch
from accelerate import Accelerator
from shoal._collectives import session

EPOCHS = 3
torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)

class Model(torch.nn.Linear):
    def forward(self, batch):
        step = len(optimizer.state) and int(optimizer.state[self.weight]["step"])
        moment = (step, accelerator.sync_gradients, accelerator.process_index)
        if moment in [(2, True, 0), (9, False, 1)] and not os.path.exists(f"killed {step}"):
            pathlib.Path(f"killed {step}").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        while step == 4 and accelerator.num_processes < 3 and not session.is_asked_to_regroup():
            time.sleep(0.01)
        # The gradient of `counts` tells which samples went into a step.
        counted = self.counts[batch].sum() * accelerator.num_processes * 2
        return (super().forward(batch[:, None] / 50) - 1).square().mean() + counted

layer = Model(1, 1)
layer.counts = torch.nn.Parameter(torch.zeros(50))
optimizer = torch.optim.Adam(layer.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
loader = torch.utils.data.DataLoader(torch.arange(50), 2, shuffle=True)

def note(optimizer, *_):
    step = len(optimizer.state) and int(optimizer.state[layer.weight]["step"])
    samples = layer.counts.grad.round().nonzero().flatten().tolist()
    print(json.dumps([step, loader.iteration, accelerator.num_processes, samples]))

optimizer.register_step_pre_hook(note)
model, optimizer, loader, scheduler = accelerator.prepare(layer, optimizer, loader, scheduler)
"""
END = """
accelerator.print("main", scheduler.scheduler.last_epoch)
assert len(set(accelerator.gather(layer.weight.detach()).flatten().tolist())) == 1
"""


@pytest.mark.slow
def test_the_manuals_edit_trains_on_each_sample_in_each_epoch(jobs):
    page = (CHECKOUT / "docs/frameworks.md").read_text()
    (loop,) = [each for each in re.findall(r"```python\n(.*?)```", page, re.S) if "accum" in each]
    flags = ("--min-np=2", "--preload=torch,accelerate")
    job = jobs.launch(3, SET_UP + loop + END, *flags).succeed()
    assert job.stderr.count("shoal: attached to Accelerate") == 1
    assert job.stderr.count("after a fault, from the survivors'") == 2
    steps = {step: rest for step, *rest in map(json.loads, re.findall(r":(\[.*\])", job.stdout))}
    sizes = [size for _, size, _ in steps.values()]
    assert set(sizes) == {2, 3}
    # A prepared scheduler advances once for each rank.
    assert re.findall(r"main (\d+)", job.stdout) == [str(sum(sizes))]
    orders = [[each for at, _, each in steps.values() if at == epoch] for epoch in range(3)]
    assert orders[0][0] != orders[1][0] != orders[2][0]
    for *whole, padded in orders:
        counts = collections.Counter(sample for step in whole for sample in step)
        assert set(counts.values()) == {1}
        assert counts.keys() | padded == set(range(50))
