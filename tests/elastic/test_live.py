"""Survivors go on from their live state, wherever in a step a worker dies."""

import re

import pytest
import torch

# The plan maps a step to the point in it at which a rank dies or is damaged, and that rank.
TRAINER = """
import ast, torch
from torch import nn
import shoal.torch as hvd
from shoal.torch import elastic

plan, width, kind = ast.literal_eval(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
hvd.init()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, width), nn.Linear(width, 1))
net.double()[0].requires_grad_(False)
optimizer = torch.optim.SGD(net[:3].parameters(), 1e-5, momentum=0.9)
if kind == "DDP":
    torch.distributed.init_process_group("shoal")
    optimizer.add_param_group({"params": net[3].parameters()})
    model = nn.parallel.DistributedDataParallel(net, broadcast_buffers=False)
else:
    model = net
    named = net.named_parameters()
    optimizer = hvd.DistributedOptimizer(optimizer, named, backward_passes_per_step=2)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)
state = elastic.TorchState(model, optimizer, schedule=schedule, scaler=scaler, n=0, losses=[])

def reach(point):
    if plan.get(state.n) == (point, hvd.rank()) and not os.path.exists(f"done{state.n}"):
        open(f"done{state.n}", "w").close()
        if point == "flip":
            net[2].weight.data.view(torch.int64)[3, 3] ^= 1 << 40
        else:
            os.kill(os.getpid(), signal.SIGKILL)

optimizer.register_step_pre_hook(lambda *_: reach("update"))

@elastic.run
def train(state):
    while state.n < 24:
        reach("start")
        if kind != "DDP" and state.n == 3:
            net[0].requires_grad_(True)
            optimizer.add_param_group({"params": net[3].parameters(), "lr": 2e-5})
        if state.n % 5 == 4:
            net[1].momentum *= 0.9
        # All ranks draw the same, so the global generator must go on alike on a newcomer.
        batches = torch.randn(hvd.size(), 2, 6, 4, dtype=torch.float64)[hvd.rank()]
        net.zero_grad()
        for number, batch in enumerate(batches):
            loss = (model(batch) - 1).square().mean()
            reach(f"forward {number}")
            scaler.scale(loss).backward()
            reach(f"backward {number}")
        if kind == "DDP":
            scaler.step(optimizer)
        else:
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
        scaler.update()
        schedule.step()
        reach("logging")
        state.losses.append(hvd.allreduce(loss.detach()).item())
        reach("end")
        reach("flip")
        state.n += 1
        time.sleep(0.1)  # Quick steps would not each get a bookmark.
        state.step_done()

train(state)
if hvd.rank() == 0:
    counts = [net[1].num_batches_tracked.item(), net[1].momentum, scaler.get_scale()]
    torch.save((list(net.parameters()), state.losses, counts), sys.argv[4])
"""
BEFORE_UPDATE = ["start", "forward 0", "backward 0", "forward 1"]
# Enough to be watched, and not copied after each step.
LARGE = 40_000


def train(jobs, plan, width, kind, *flags):
    """Returns the job, having compared its result with an undisturbed one's."""
    flags = ["--min-np=3", "--preload=torch", *flags]
    script = jobs.script(TRAINER)
    started = [
        jobs.start("launch", "-np=3", *flags, "python", script, repr(each), str(width), kind, name)
        for each, name in [(plan, "found.pt"), ({}, "wanted.pt")]
    ]
    for job in started:
        job.succeed()
    found, wanted = (torch.load(jobs.folder / name) for name in ("found.pt", "wanted.pt"))
    torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-9)
    return started[0]


def origins(job):
    return re.findall(r"after a fault, from (.*): regroup", job.stderr)


@pytest.mark.parametrize(
    ("kind", "hosts"), [("optimizer", "127.0.0.1:2,127.0.0.2:1"), ("DDP", "localhost:3")]
)
def test_no_finished_step_is_redone_wherever_a_worker_dies(jobs, kind, hosts):
    points = [*BEFORE_UPDATE, "backward 1", "update", "logging", "end"]
    plan = {3 + 2 * number: (point, number % 3) for number, point in enumerate(points)}
    job = train(jobs, plan, 4, kind, "-H", hosts)
    steps = [int(re.fullmatch(r"the survivors' step (\d+)", each)[1]) for each in origins(job)]
    # A worker that dies at a step's start may cut short the others' last collective before it.
    for step, (planned, (point, _)) in zip(steps, plan.items(), strict=True):
        assert step - planned in {"start": (-1, 0), "end": (0, 1)}.get(point, (0,))


def test_a_large_state_falls_back_to_the_commit_only_if_its_update_has_begun(jobs):
    plan = {6: ("forward 0", 0), 9: ("backward 0", 2), 14: ("logging", 1)}
    job = train(jobs, plan, LARGE, "optimizer", "-H", "127.0.0.1:2,127.0.0.2:1")
    *live, last = origins(job)
    assert live == ["the survivors' step 6", "the survivors' step 9"]
    assert re.fullmatch(
        r"the commit of step \d+, since the weights had changed since the last step_done\(\)"
        "|the survivors' step 14",  # The victim may have died before their reduction had ended.
        last,
    )


def test_a_rank_with_a_flipped_bit_is_named_and_its_gradients_are_undone(jobs):
    job = train(jobs, {2: ("flip", 1)}, LARGE, "optimizer")
    assert re.search(r"rank 1 on \S+ differed from the majority in model.2.weight, so", job.stderr)
    assert origins(job) == ["the last commit, since the ranks differed"]


@pytest.mark.slow
def test_a_large_state_reaches_a_new_node_with_no_commit_and_can_then_roll_back(jobs, discovery):
    source = """
        import torch
        import shoal.torch as hvd
        hvd.init()
        model = torch.nn.Linear(2**12, 2**12 + 8, bias=False)
        model.weight.data.zero_()

        @hvd.elastic.run
        def train(state):
            print("size", hvd.size(), "at", state.n, [model.weight.min().item()])
            if hvd.size() == 2 and state.n:
                state.restore()
                print("restored", state.n, [model.weight.min().item()])
            while hvd.size() == 1:
                model.weight.data.fill_(state.n + 1)
                state.n += 1
                state.step_done()
                print("step", state.n)

        train(hvd.elastic.TorchState(model, n=0))
    """
    discovery("echo 127.0.0.1:1")
    flags = ["--min-np=1", "--preload=torch", "--commit-interval=1000"]
    job = jobs.launch(1, source, *flags, *discovery.flags, "--network-interface=lo")
    job.wait_for("step 3")
    discovery(r"printf '127.0.0.1:1\n127.0.0.2:1\n'")
    joined = re.findall(r"size 2 at ([1-9]\d*) \[(\d+)\.0\]", job.succeed().stdout)
    assert joined == [(joined[0][0],) * 2] * 2
    # The new node may have the commit already, or the job regroups to fetch it.
    assert len(re.findall(r"(?:restored|size 2 at) 0 \[0.0\]", job.stdout)) >= 2
