"""Decentralized training while ranks are lost, drained and added."""

import json
import os
import re
import signal

import numpy as np
import pytest

from support.jobs import wait_until
from support.ranks import logical_nodes

# Each call of the training function prints a line with what it was left with and what it finds.
FOLLOWED = """
import json, torch
import shoal.torch as bf
from shoal.torch import elastic

def report(kind, **facts):
    print(json.dumps({"kind": kind, "pid": os.getpid(), "daemon": os.getppid(), **facts}))
"""
# The loss has no gradient, so only gossip moves the model, and it moves slowly.
OPTIMIZER = """
from shoal._decentralized import windows
bf.init(lambda size: bf.RingGraph(size, 2))
model = torch.nn.Linear(1, 40_000, bias=False).double()
optimizer = getattr(bf, sys.argv[1])(torch.optim.SGD(model.parameters(), 0.1), model)
optimizer.schedule = bf.GetDynamicOnePeerSendRecvRanks
state = elastic.TorchState(model, optimizer, steps=0)
value = lambda: model.weight[-1].item()
mass = lambda: bf.win_associated_p("weight") if bf.get_current_created_window_names() else 1

@elastic.run
def train(state):
    report("enter", rank=bf.rank(), size=bf.size(), value=value(), steps=state.steps,
           sources=bf.in_neighbor_ranks())
    try:
        while not bf.broadcast_object(os.path.exists("stop")) if sys.argv[2] == "in step" \\
                else not os.path.exists("stop"):
            optimizer.zero_grad()
            (0 * model(torch.ones(1).double()).sum()).backward()
            if "PushSum" in sys.argv[1]:  # Mass still on its way would move a model at the resize.
                windows.by_name["weight"].settle()
            optimizer.step()
            model.weight.data += os.getpid() % 100 * 0.01
            state.steps += 1
            time.sleep(0.01)
            state.step_done()
            if state.steps % 10 == 0:
                report("step", size=bf.size())
    except Exception:
        report("leave", value=value(), steps=state.steps, p=mass())
        raise

train(state)
report("done")
"""
PUSH_SUM = """
bf.init()
x = torch.zeros(3).double()
bf.win_create(x, "x", zero_init=True)
bf.turn_on_win_ops_with_associated_p()
state = elastic.ObjectState(has_begun=False, nothing=None)
state.decentralize("nothing", in_step=False)
chooser = np.random.default_rng()

@elastic.run
def train(state):
    if not state.has_begun:
        x[:], state.has_begun = 10.0 ** bf.rank(), True
    report("enter", rank=bf.rank(), size=bf.size())
    while not os.path.exists("stop"):
        # Little moves, so that a leaver still has most of its own.
        peer = chooser.choice(bf.out_neighbor_ranks())
        bf.win_accumulate(x, "x", 1 - 1e-6, {peer: 1e-6}, require_mutex=True)
        time.sleep(chooser.uniform(0, 0.01))
        bf.win_update_then_collect("x")
        state.step_done()

train(state)
bf.win_update_then_collect("x")
report("done", mass=x[0].item(), p=bf.win_associated_p("x"))
"""


class Followed:
    def __init__(self, jobs, source, *flags, arguments=()):
        self.folder = jobs.folder
        script = jobs.script(FOLLOWED + source)
        preload = "--preload=torch,torch._dynamo,networkx"
        self.job = jobs.start("launch", preload, *flags, "python", script, *arguments)

    def reports(self, kind):
        found = map(json.loads, re.findall(r'\{"kind".*\}(?=\n)', self.job.stdout))
        return [each for each in found if each["kind"] == kind]

    def wait_for(self, kind, count):
        def have_come():
            assert self.job.process.poll() is None, self.job.stderr
            return len(self.reports(kind)) >= count

        wait_until(have_come, lambda: f"{count} of {kind}\n{self.job.stdout}{self.job.stderr}", 90)
        return self.reports(kind)[:count]

    def wait_for_steps(self):
        self.wait_for("step", len(self.reports("step")) + 8)

    def finish(self):
        (self.folder / "stop").touch()
        self.job.succeed()
        return self.reports("done")


@pytest.mark.parametrize(
    ("optimizer", "pace", "slots"),
    [
        ("DistributedAdaptWithCombineOptimizer", "in step", [2, 2]),
        ("DistributedPushSumOptimizer", "in step", [4]),
        ("DistributedWinPutOptimizer", "free", [4]),
    ],
)
def test_survivors_keep_their_models_and_a_newcomer_gets_their_mean(jobs, optimizer, pace, slots):
    flags = ["-np", "4", "--min-np=2", "-H", logical_nodes(slots), "--commit-interval=0.05"]
    run = Followed(jobs, OPTIMIZER, *flags, arguments=[optimizer, pace])
    first = run.wait_for("enter", 4)
    run.wait_for_steps()
    os.kill(next(each["pid"] for each in first if each["rank"] == 1), signal.SIGKILL)
    entries, leavings = run.wait_for("enter", 11), run.wait_for("leave", 6)
    for entered, left in [(entries[4:7], leavings[:3]), (entries[7:], leavings[3:])]:
        before = {each["pid"]: each["value"] for each in left}
        assert np.ptp(list(before.values())) > 1e-4
        for each in entered:
            assert each["sources"] == [(each["rank"] - 1) % len(entered)]
            assert 0 < each["steps"] == entered[0]["steps"] <= min(e["steps"] for e in left)
        kept = [each for each in entered if each["pid"] in before]
        (*newcomer,) = [each["value"] for each in entered if each["pid"] not in before]
        assert len(kept) == 3
        assert [e["value"] for e in kept] == pytest.approx([before[e["pid"]] for e in kept], 1e-12)
        mean = np.average(list(before.values()), weights=[each["p"] for each in left])
        assert newcomer == pytest.approx([mean] * len(newcomer), 1e-12)
    assert entries[7]["steps"] == min(each["steps"] for each in leavings[3:])
    run.wait_for_steps()
    assert len(run.finish()) == 4


def test_a_drained_node_hands_over_its_push_sum_mass(jobs):
    run = Followed(jobs, PUSH_SUM, "-np", "4", "--min-np=2", "-H", logical_nodes([2, 2]))
    first = run.wait_for("enter", 4)
    os.kill(next(each["daemon"] for each in first if each["rank"] == 3), signal.SIGTERM)
    assert [each["size"] for each in run.wait_for("enter", 6)[4:]] == [2, 2]
    done = run.finish()
    assert sum(each["mass"] for each in done) == pytest.approx(1111, 1e-12)
    assert sorted(each["mass"] for each in done) == pytest.approx([551, 560], abs=1)
    assert sum(each["p"] for each in done) == pytest.approx(4, 1e-12)


def test_a_decentralized_job_resumes_from_its_snapshot(jobs):
    arguments = ["DistributedPullGetOptimizer", "free"]
    run = Followed(jobs, OPTIMIZER, "-np", "3", "--state-dir=state", arguments=arguments)
    (first,) = [each for each in run.wait_for("enter", 3) if each["rank"] == 0]
    run.wait_for_steps()
    run.job.process.terminate()
    assert run.job.wait() == 75
    (left,) = [each for each in run.reports("leave") if each["pid"] == first["pid"]]
    run = Followed(jobs, OPTIMIZER, "-np", "2", "--state-dir=state", arguments=arguments)
    for each in run.wait_for("enter", 2):
        assert (each["value"], each["steps"]) == (left["value"], left["steps"])
    assert len(run.finish()) == 2


def test_commits_go_on_counting_when_the_rank_that_wrote_them_is_lost(jobs):
    source = """
bf.init()
state = elastic.ObjectState(own=0, steps=0)
state.decentralize("own")

@elastic.run
def train(state):
    while state.steps < 25:
        state.steps += 1
        state.commit()
        if state.steps == 20 and rank == 0 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        bf.barrier()

train(state)
"""
    Followed(jobs, source, "-np=2", "--min-np=1", "--state-dir=state").job.succeed()
    newest = max(int(re.search(r"\d+", p.name)[0]) for p in jobs.folder.glob("state/commit-*"))
    assert newest >= 25
