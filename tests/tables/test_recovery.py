"""Tables through faults, resizes and restarts, and the example."""

import os
import re
import signal

import pytest

from support.jobs import CHECKOUT
from support.ranks import logical_nodes

# One optimizer in each mode adds up how often each sample has been used, in a row of its own. The
# sync one uses Adagrad, whose state must survive too.
COUNTER = """
import torch
from torch.utils.data import DataLoader
import shoal.torch as hvd
from shoal.torch import elastic, ps

hvd.init()
data = torch.arange(60) * 10**15
modes = {"sync": {}, "async": {}, "half_async": {"max_merge": 2}, "geo": {"k_steps": 3}}
models, optimizers = torch.nn.ModuleDict(), {}
for mode, options in modes.items():
    models[mode] = model = torch.nn.ParameterDict({"total": torch.zeros(5000).double()})
    model.table = ps.Embedding(1, mode, init_range=0, dtype=torch.float64)
    kind = torch.optim.Adagrad if mode == "sync" else torch.optim.SGD
    optimizers[mode] = ps.DistributedOptimizer(kind(model.parameters(), 1), model, mode, **options)
sampler = elastic.GlobalBatchSampler(data, 12)
named = {f"{mode}_optimizer": each for mode, each in optimizers.items()}
state = elastic.TorchState(models, sampler=sampler, steps=0, **named)

@elastic.run
def train(state):
    print("enter", os.getpid(), os.getppid(), hvd.rank(), hvd.size(), hvd.local_rank(), state.steps)
    loader = DataLoader(data, batch_sampler=sampler)
    while True:
        for step in sampler.steps(loader, *optimizers.values()):
            models.zero_grad()
            for ids, _ in step:
                for mode, model in models.items():
                    scale = hvd.size() if mode in ("sync", "geo") else 1
                    (-scale * (model.table(ids).sum() + len(ids) * model.total.sum())).backward()
            for optimizer in optimizers.values():
                optimizer.step()
            state.steps += 1
            if hvd.rank() == 0:
                with open("steps", "a") as log:
                    print(state.steps, hvd.size(), file=log)
            state.step_done() if state.steps % 7 else state.commit()
        if hvd.broadcast_object(os.path.exists("stop")):
            return

train(state)
for mode, model in models.items():
    row, total = sampler.epoch, 60 * sampler.epoch
    if mode == "sync":
        row, total = (sum(n**-0.5 for n in range(1, end + 1)) for end in (row, state.steps))
    assert (model.table(data) - row).abs().max() < 1e-8, (mode, row, model.table(data))
    assert (model.total - total).abs().max() < 1e-8, (mode, total, model.total)
    assert optimizers[mode].global_step == state.steps == 5 * sampler.epoch
print("verified")
"""


@pytest.mark.slow
def test_every_push_counts_once_in_every_mode_whatever_is_lost(training, jobs):
    folder = training.folder / "state"

    def launch(slots):
        flags = f"--min-np 1 --blacklist-cooldown-range 900 900 --state-dir {folder}"
        return jobs.start(
            "launch",
            "--preload=torch",
            "-H",
            logical_nodes(slots),
            *flags.split(),
            jobs.script(COUNTER),
        )

    job = launch([2, 1, 1])
    training.wait_for_steps(job, 4, count=10)
    training.kill(job, 0)
    job.wait_for("after a fault")
    training.wait_for_steps(job, 4, count=10)
    daemons = [training.member(job, rank)[1] for rank in range(4)]
    os.kill(next(each for each in daemons if daemons.count(each) == 1), signal.SIGKILL)
    training.wait_for_steps(job, 3, count=10)
    for size in (1, 3):
        jobs.start("shoal", "resize", str(size), "--job", str(job.process.pid)).succeed()
        training.wait_for_steps(job, size, count=10)
    assert "snapshot" not in job.stderr
    assert "start empty" not in job.stderr
    job.process.terminate()
    assert job.wait() == 75
    last = training.steps()[-1][0]
    job = launch([2])
    training.wait_for_steps(job, 2, count=10)
    assert training.entries(job)[0][-1] == last
    training.finish(job, size=2)


def launch_with_no_commits_but_at_resizes(jobs):
    flags = "-np 3 --min-np 1 --commit-interval 900 --blacklist-cooldown-range 900 900"
    script = jobs.script(COUNTER.replace(" if state.steps % 7 else state.commit()", ""))
    hosts = logical_nodes([1, 1, 1])
    return jobs.start("launch", "--preload=torch", "-H", hosts, *flags.split(), script)


def test_a_shard_that_was_empty_at_the_commit_is_rolled_back_too(training, jobs):
    job = launch_with_no_commits_but_at_resizes(jobs)
    training.wait_for_steps(job, 3, count=10)
    training.kill(job, 0)
    job.wait_for("after a fault")
    training.wait_for_steps(job, 3, count=10)
    training.finish(job, size=3)


@pytest.mark.parametrize("sizes", [(), (2, 3)], ids=["first commit", "after growing"])
def test_lost_rows_end_the_job_with_the_reason(training, jobs, sizes):
    """Each of two nodes has all shards, so their commit seems whole long after a third joins."""
    job = launch_with_no_commits_but_at_resizes(jobs)
    training.wait_for_steps(job, 3, count=10)
    for size in sizes:
        jobs.start("shoal", "resize", str(size), "--job", str(job.process.pid)).succeed()
        training.wait_for_steps(job, size, count=10)
    daemons = [training.member(job, rank)[1] for rank in (1, 2)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for daemon in daemons:
            os.kill(daemon, number)
    assert job.wait(40) == 1
    assert "some of the state's shards are lost" in job.report


PRETRAINED = """
import torch
import shoal.torch as hvd
from shoal.torch import elastic, ps

hvd.init()
early, inside, ids = ps.Embedding(1, "early"), ps.Embedding(1, "inside"), torch.arange(50)
if not os.path.exists("killed") and hvd.rank() == 0:
    early.assign(ids, torch.ones(50, 1))
    while not os.path.exists("started 1"):
        time.sleep(0.01)
    open("killed", "w").close()
    os.kill(os.getpid(), 9)
open(f"started {hvd.rank()}", "w").close()

@elastic.run
def train(state):
    if state.steps == 0:
        inside.assign(ids, torch.ones(50, 1))
    hvd.barrier()
    print("rows", len(early.ids()), len(inside.ids()))

train(elastic.ObjectState(steps=0))
"""


def test_rows_lost_before_the_first_commit_are_reported(jobs):
    job = jobs.launch(2, PRETRAINED, "--min-np=2", "--preload=torch").succeed()
    assert job.stdout.count("rows 0 50") == 2
    assert job.stderr.count("any rows assigned before elastic.run are lost") == 1


EXAMPLE = """
import runpy
for mode in ("sync", "async", "half_async", "geo"):
    sys.argv[1:] = ["--mode", mode, "--export", "clicks.safetensors"]
    example = runpy.run_path({path!r})
    example["main"]()
    sh.shutdown()
"""


@pytest.mark.slow
def test_the_examples_modes_come_within_a_point_of_sync(jobs):
    source = EXAMPLE.format(path=str(CHECKOUT / "examples" / "clicks.py"))
    job = jobs.launch(3, source, "--preload=torch").succeed(150)
    exact, *others = map(float, re.findall(r"test accuracy: (.*)%", job.stdout))
    assert exact > 80
    assert others == pytest.approx([exact] * 3, abs=1)
    assert (jobs.folder / "clicks.safetensors").exists()
