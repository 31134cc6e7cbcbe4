"""After a fault or resize, whatever holds a group, a rank or a size is renewed, or says so."""

import re

import pytest

from shoal.torch.elastic._meshes import is_torch_known
from support.ranks import logical_nodes

FLAGS = ["--preload=torch,torch._dynamo", "--min-np", "1", "--commit-interval", "0"]

# `drive` takes the job through its faults, each once the job is whole again. A script then checks
# itself against one undisturbed process.
COMMON = """
import copy, pickle, pytest, torch, torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from shoal.torch import elastic

def data(step):
    return torch.randn(6, 5, generator=torch.manual_seed(step), dtype=torch.float64)

def own(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]

armed = None

def die_if(place):
    if armed == place:
        os.kill(os.getpid(), 9)

def drive(state, take_step, faults):
    global armed
    print("enter", os.getpid(), dist.get_world_size(), flush=True)
    first = state.steps
    while True:
        left = [each for each in faults if not os.path.exists(str(each))]
        dist.broadcast_object_list(box := [left], 0)
        if dist.get_world_size() == 3 and state.steps >= first + 2:
            if not box[0]:
                return
            if dist.get_rank() == box[0][0][0]:
                open(str(box[0][0]), "w").close()
                armed = box[0][0][1]
        take_step(data(state.steps))
        state.steps += 1
        time.sleep(0.05)
        state.step_done()

dist.init_process_group("shoal")
"""

SHARDED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.tied, self.twin = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.twin.weight, self.last = self.tied.weight, nn.Linear(7, 2)
        self.double()

    def forward(self, batch):
        hidden = self.first(batch).tanh()
        die_if("forward")
        hidden.register_hook(lambda _: die_if("backward"))
        hidden = self.twin(self.tied(hidden).tanh())
        return checkpoint(self.last, hidden, use_reentrant=False).square().mean()

class Run:
    def __init__(self, model, table):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), 0.01)
        self.mean, self.table = copy.deepcopy(model.first.weight.detach()), table

    def step(self, batch):
        for is_last, part in enumerate([batch, 2 * batch]):
            getattr(self.model, "set_requires_gradient_sync", id)(bool(is_last))
            self.model(part).backward()
        if torch.__version__ < "2.7":  # Its own clipping of shards is off by about 1e-6.
            gradients = [each.grad for each in self.model.parameters()]
            norm = nn.utils.get_total_norm(gradients)
            norm = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
            for each in gradients:
                each.mul_(min(1, 0.1 / norm))
        else:
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.mean.lerp_(self.model.first.weight.detach(), 0.5)
        self.table.copy_((self.table.view(7, 2, 2) + 1).view(7, 4))

    def state_dict(self):
        return {"mean": self.mean, "table": self.table}

    def load_state_dict(self, saved):
        for name, each in saved.items():
            getattr(self, name).copy_(each)

mesh, model = init_device_mesh("cpu", (dist.get_world_size(),)), Net()
for part in (model.first, model.last, model):
    fully_shard(part, mesh=mesh)
table = torch.arange(28.0).view(7, 4)
run = Run(model, distribute_tensor(table.clone(), mesh, [Shard(0)]))
parameters, view, forgotten = list(model.parameters()), model.state_dict(), []
state = elastic.TorchState(model, run.optimizer, run=run, steps=0)

@elastic.run
def train(state):
    assert (mesh.size(), mesh.get_local_rank()) == (dist.get_world_size(), dist.get_rank())
    for each in forgotten:
        with pytest.raises(ValueError, match="DTensor is from before a resize"):
            each.sum()
        with pytest.raises(ValueError, match="DTensor is from before a resize"), torch.no_grad():
            each.to_local()
    forgotten.append(run.table.clone())
    drive(state, lambda batch: run.step(own(batch)), [(1, "forward"), (0, "backward")])

train(state)
if torch.__version__ < "2.7":  # Its first forward pass moves uneven shards away from their views.
    view = model.state_dict()
alone = Run(Net(), table)
for step in range(state.steps):
    alone.step(data(step))
assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
for ours, theirs in [(view, alone.model.state_dict()), (run.state_dict(), alone.state_dict())]:
    assert_close({name: each.full_tensor() for name, each in ours.items()}, dict(theirs))
print("verified", len(forgotten))
"""


def entries(job):
    return [tuple(map(int, each)) for each in re.findall(r"enter (\d+) (\d+)", job.stdout)]


@pytest.mark.skipif(not is_torch_known(), reason="on this torch, the script starts again")
@pytest.mark.parametrize("least", ["1", pytest.param("3", marks=pytest.mark.slow)])
def test_shards_are_laid_out_anew_in_the_same_objects(jobs, least):
    """With no fewer than three, ranks change their places and the size stays."""
    job = jobs.launch(3, COMMON + SHARDED, *FLAGS, "--min-np", least).succeed(240)
    calls = sorted(map(int, re.findall(r"verified (\d+)", job.stdout)))
    assert len(calls) == 3
    assert calls[-1] >= 3
    assert len({pid for pid, _ in entries(job)}) == 5
    assert "starts again" not in job.stderr


REPLICATED = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DistributedSampler
from shoal.torch._backend import samplers

class Counting(DistributedSampler):
    def __init__(self, dataset):
        super().__init__(dataset)
        self.first = self.rank

def build():
    torch.manual_seed(0)
    return nn.Linear(5, 3).double()

def step(models, batch):
    for model in models:
        loss = model(batch).square().mean()
        die_if("backward")
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()

world, born = dist.group.WORLD, (dist.get_rank(), dist.get_world_size())
model = nn.parallel.DistributedDataParallel(build(), process_group=world)
copied, unpickled = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
model.register_comm_hook({"group": world}, lambda box, bucket: allreduce_hook(box["group"], bucket))
subgroup = dist.new_group()
counting, whole = Counting(range(12)), DistributedSampler(range(12), 1, 0)
sampler = copy.deepcopy(DistributedSampler(range(12), shuffle=False))
state = elastic.TorchState(model, copied=copied, unpickled=unpickled, steps=0)

@elastic.run
def train(state):
    rank, size = dist.get_rank(), dist.get_world_size()
    assert (dist.get_rank(world), dist.get_world_size(world), world.rank()) == (rank, size, rank)
    assert (list(sampler), len(whole)) == (list(range(rank, 12, size)), 12)
    if (rank, size) != born:
        for ask in (subgroup.size, subgroup.barrier, counting.__len__):
            with pytest.raises(ValueError, match="from before a resize"):
                ask()
        print("refused")
    fresh = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), process_group=world)
    fresh(torch.full([1], 2.0 * rank)).backward()
    assert_close(fresh.module.weight.grad.item(), size - 1.0)
    drive(state, lambda batch: step([model, copied, unpickled], own(batch)), [(0, "backward")])

train(state)
alone = build()
for number in range(state.steps):
    step([alone], data(number))
for each in (model, copied, unpickled):
    assert_close(each.module.state_dict(), alone.state_dict())
place = dist.get_rank(), dist.get_world_size()
samplers.renew(place, (0, 1))  # A job of one rank divides its data as `whole` does.
samplers.renew((0, 1), place)
assert (len(sampler), len(whole)) == (4, 12)
print("verified")
"""


def test_copies_and_saved_references_follow_the_job(jobs):
    job = jobs.launch(3, COMMON + REPLICATED, *FLAGS).succeed(240)
    assert job.stdout.count("verified") == 3
    assert "refused" in job.stdout


UNRENEWABLE = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def build():
    torch.manual_seed(0)
    return nn.Linear(5, 7).double()

def step(model, batch):
    loss = (model(batch) - teacher(2 * batch).detach()).square().mean()
    die_if("backward")
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.zero_grad()

dist.barrier()
shape = (1, dist.get_world_size()) if CASE == "two dimensions" else (dist.get_world_size(),)
mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
model, teacher = fully_shard(build(), mesh=mesh), build()
if CASE == "teacher":
    fully_shard(teacher.requires_grad_(False))
state = elastic.TorchState(model, steps=0)
if CASE == "no commit" and rank == 1 and not os.path.exists("died"):
    state.save = lambda: (open("died", "w").close(), os.kill(os.getpid(), 9))

faults = [] if CASE == "no commit" else [(1, "backward")]
elastic.run(drive)(state, lambda batch: step(model, own(batch)), faults)
alone, teacher = build(), build()
for number in range(state.steps):
    step(alone, data(number))
assert_close(model.weight.full_tensor(), alone.weight)
print("verified")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("two dimensions", r"a device mesh of shape \[1, \d\] has groups of its own"),
        ("teacher", r"a DTensor of shape \[7(, 5)?\] is not part of the state"),
        ("no commit", "no commit has the shards"),
    ],
)
def test_what_cannot_be_renewed_starts_again_and_says_why(jobs, case, reason):
    source = f"CASE = {case!r}\n{COMMON}{UNRENEWABLE}"
    job = jobs.launch(3, source, *FLAGS, "--min-np", "3", "-H", logical_nodes([2, 1])).succeed(240)
    assert job.stdout.count("verified") == 3
    assert re.search(f"the script starts again, since {reason}", job.stderr)
