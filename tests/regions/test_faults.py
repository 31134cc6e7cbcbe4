"""DiLoCo and compressed gradients through kills, joins, drains and stops."""

import json
import re

import psutil
import pytest

from support.jobs import CHECKOUT, wait_until
from support.ranks import logical_nodes

FLAGS = ["--preload=torch,torch._dynamo", "--min-np=1"]
TESTS = {"PYTHONPATH": str(CHECKOUT / "tests")}

# Each step adds 1 to `counter` on every replica, so the shared weights count the steps in them.
# It trains up to the step of a file "finish-STEP". A rank that finds "kill RANK PLACE" dies there,
# and a newcomer gets no weights while "hold" exists.
DILOCO = """
    import glob, json, pathlib, torch, shoal.torch as hvd
    from regions.reference import *
    from shoal.torch._diloco import fragment, handover
    hvd.init()
    model = build(seed=os.getpid())
    model[0].requires_grad_(False)
    model.counter = torch.nn.Parameter(torch.zeros(128))
    plain = torch.optim.SGD(
        [{"params": model[2:].parameters()}, {"params": [model.counter], "lr": 1, "momentum": 0}],
        0.02, momentum=0.5,
    )
    optimizer = hvd.DiLoCoOptimizer(plain, model, 5, outer_lr=1, outer_momentum=0)

    def chance(place):
        if (order := pathlib.Path(f"kill {hvd.rank()} {place}")).exists():
            order.unlink()
            os.kill(os.getpid(), 9)

    def apply(self, outcome, stock=fragment.Fragment.apply):
        chance("round")
        stock(self, outcome)

    def take_in(self, stock=handover.Task._advance):
        is_held = "_receive" in repr(self._jobs) and os.path.exists("hold")
        return False if is_held else stock(self)

    fragment.Fragment.apply, handover.Task._advance = apply, take_in

    @hvd.elastic.run
    def train(state):
        print("size", hvd.size(), "at", state.step, flush=True)
        while not any(state.step >= int(each[7:]) for each in glob.glob("finish-*")):
            optimizer.zero_grad()
            (loss_of(model, rows(state.step, hvd.rank())) - model.counter.sum()).backward()
            chance("step")
            optimizer.step()
            state.step += 1
            note = [os.getpid(), hvd.rank(), hvd.size(), state.step, model.counter[0].item()]
            with open("steps", "a") as file:
                file.write(json.dumps([*note, state._holds_state()]) + "\\n")
            time.sleep(0.2 if os.path.exists(f"slow {hvd.rank()}") else 0.02)
            state.step_done()
        optimizer.merge_replicas()

    train(hvd.elastic.TorchState(model, optimizer, step=0))
    print("end", flat(model.parameters()).sum().item(), model.counter[0].item())
"""


class Steps:
    def __init__(self, jobs):
        self.folder = jobs.folder

    def all(self):
        """Each has a process, rank, size, step and counter, and whether it has the state."""
        path = self.folder / "steps"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def wait_for(self, job, size, has_state=True, steps=12):
        """Until the last rank has taken so many more steps at that size."""
        seen, wanted = len(self.all()), [size - 1, size, has_state]

        def count():
            assert job.process.poll() is None, job.stderr
            return sum([*each[1:3], each[5]] == wanted for each in self.all()[seen:])

        wait_until(lambda: count() >= steps, lambda: job.stderr)

    def kill(self, job, rank, place):
        kills = job.stderr.count("killed by SIGKILL")
        (self.folder / f"kill {rank} {place}").touch()
        job.wait_for("killed by SIGKILL", kills + 1)
        job.wait_for("after a fault", kills + 1)

    def finish(self, job, size):
        (self.folder / f"finish-{max(each[3] for each in self.all()) + 40}").touch()
        ends = re.findall(r"end (\S+) (\S+)", job.succeed().stdout)
        assert (len(ends), len(set(ends))) == (size, 1), job.stdout
        assert "Traceback" not in job.stderr
        return float(ends[0][1])


def launch(jobs, slots, *flags):
    return jobs.launch(sum(slots), DILOCO, "-H", logical_nodes(slots), *FLAGS, *flags, env=TESTS)


def test_survivors_keep_their_progress_and_do_not_wait_for_a_newcomers_weights(jobs):
    job, steps = launch(jobs, [2, 1, 1]), Steps(jobs)
    steps.wait_for(job, 4)
    steps.kill(job, 0, "step")  # Its replica has another rank.
    steps.wait_for(job, 4)
    (jobs.folder / "hold").touch()
    steps.kill(job, 3, "round")
    steps.wait_for(job, 4, has_state=False)
    steps.kill(job, 2, "round")  # Now two replicas wait.
    steps.wait_for(job, 4, has_state=False)
    (jobs.folder / "hold").unlink()
    steps.wait_for(job, 4)
    counter = steps.finish(job, 4)

    notes = [each for each in steps.all() if each[5]]
    last = max(each[3] for each in notes)
    # Only the steps by which a replica was ahead at a change are done again.
    assert last - 5 <= counter <= last + 6 * 5
    for process in {each[0] for each in notes}:
        own = [each for each in notes if each[0] == process]
        assert all(step - 5 <= count for _, _, _, step, count, _ in own), own
    assert len({each[0] for each in notes if each[3] == 1} & {each[0] for each in notes[-8:]}) == 1


@pytest.mark.slow
def test_the_last_replica_with_the_weights_stays_until_a_newcomer_has_them(jobs):
    job, steps = launch(jobs, [1, 1]), Steps(jobs)
    steps.wait_for(job, 2)
    (jobs.folder / "hold").touch()
    steps.kill(job, 1, "step")
    steps.wait_for(job, 2, has_state=False)
    drain = jobs.start("shoal", "drain", "127.0.0.1", f"--job={job.process.pid}")
    steps.wait_for(job, 2, has_state=False, steps=60)
    (jobs.folder / "hold").unlink()
    steps.wait_for(job, 1)
    drain.succeed()
    assert steps.finish(job, 1) >= max(each[3] for each in steps.all()) - 5


@pytest.mark.slow
def test_a_newcomer_that_is_left_alone_goes_back_to_its_nodes_commit(jobs):
    job, steps = launch(jobs, [1, 1], "--blacklist-cooldown-range", "1", "1"), Steps(jobs)
    steps.wait_for(job, 2)
    (jobs.folder / "hold").touch()
    steps.kill(job, 1, "step")
    steps.wait_for(job, 2, has_state=False)
    psutil.Process(next(each[0] for each in reversed(steps.all()) if each[5])).parent().kill()
    job.wait_for("training on 1 rank after a fault, from the")
    (jobs.folder / "hold").unlink()
    steps.wait_for(job, 2)
    assert steps.finish(job, 2) == pytest.approx(max(each[3] for each in steps.all()), abs=5)


@pytest.mark.slow
def test_a_replica_that_is_drained_leaves_its_progress_behind(jobs):
    flags = ("-H", logical_nodes([1, 1]), *FLAGS)
    source = DILOCO.replace("model, 5,", "model, 10_000,").replace(
        "- model", "- hvd.rank() * model"
    )
    job, steps = jobs.launch(2, source, *flags, env=TESTS), Steps(jobs)
    steps.wait_for(job, 2)
    jobs.start("shoal", "drain", "127.0.0.2", f"--job={job.process.pid}").succeed()
    steps.wait_for(job, 1)
    # Only rank 1 has counted, and the mean is weighted by the replicas' steps.
    own, other = (max(e[3] for e in steps.all() if e[1:3] == [rank, 2]) for rank in range(2))
    assert steps.finish(job, 1) == pytest.approx(other * other / (own + other))


@pytest.mark.slow
def test_a_stopped_job_resumes_at_another_size(jobs):
    job, steps = launch(jobs, [2, 1], "--state-dir=state"), Steps(jobs)
    steps.wait_for(job, 3, steps=30)
    (jobs.folder / "slow 2").touch()  # The other replica runs ahead, until it must wait.
    steps.wait_for(job, 3, steps=4)
    job.process.terminate()
    assert job.wait() == 75, job.stderr
    (jobs.folder / "slow 2").unlink()
    stopped_at, *_, fastest = sorted({each[0]: each[3] for each in steps.all()}.values())
    job = launch(jobs, [1, 1], "--state-dir=state")
    steps.wait_for(job, 2)
    assert f"size 2 at {stopped_at}\n" in job.stdout
    # The steps by which one replica was ahead are in the weights, and are done again.
    extra = steps.finish(job, 2) - max(each[3] for each in steps.all())
    assert -0.01 < extra < fastest - stopped_at + 0.01


HOOKED = """
    import torch, torch.distributed as dist, shoal.torch as hvd
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
    dist.init_process_group("shoal")
    torch.manual_seed(0)
    layers = [torch.nn.Linear(100, 100, bias=False) for _ in range(3)]
    models = [torch.nn.parallel.DistributedDataParallel(each) for each in layers[:2]]
    models[0].register_comm_hook(hvd.Compression.int4, hvd.compression_hook)
    hook_state = power.PowerSGDState(None, start_powerSGD_iter=3)
    models[1].register_comm_hook(hook_state, power.powerSGD_hook)
    plain = torch.optim.SGD(layers[2].parameters(), 1)
    optimizers = [torch.optim.SGD(each.parameters(), 1) for each in models]
    optimizers.append(hvd.DistributedOptimizer(plain, compression=hvd.Compression.int4))
    start = [each.weight.detach().clone() for each in layers]
    mean = torch.randn(100, 1) @ torch.randn(1, 100)

    @hvd.elastic.run
    def train(state):
        while state.step < 30 or hvd.size() < 3 or state.whole < 40:
            # The ranks' gradients differ by noise that cancels.
            noises = torch.randn(hvd.size(), 100, 100, generator=torch.manual_seed(hvd.size()))
            gradient = mean + (noises - noises.mean(0))[hvd.rank()]
            if (state.step, hvd.rank()) == (25, 1) and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), 9)
            for model, optimizer in zip([*models, layers[2]], optimizers):
                optimizer.zero_grad()
                (model(torch.eye(100)).T * gradient).sum().backward()
            optimizers[2].synchronize()
            with optimizers[2].skip_synchronize():
                for optimizer in optimizers:
                    optimizer.step()
            state.step, state.whole = state.step + 1, state.whole + (hvd.size() == 3)
            time.sleep(0.02)
            state.step_done()

    parts = {f"part{n}": each for n, each in enumerate([*models, layers[2], *optimizers])}
    train(state := hvd.elastic.TorchState(**parts, step=0, whole=0))
    for layer, first in zip(layers, start):
        error = (first - layer.weight.detach() - state.step * mean).norm() / mean.norm()
        print("error", error.item(), layer.weight.sum().item())
    assert hook_state.error_dict
"""


def test_residuals_stay_right_through_a_kill_and_a_join(jobs):
    job = jobs.launch(3, HOOKED, "-H", logical_nodes([1, 2]), *FLAGS).succeed()
    assert "training on 2 ranks after a fault" in job.stderr
    results = [re.findall(r"error (\S+) (\S+)", "\n".join(job.lines(rank))) for rank in range(3)]
    assert results[0] == results[1] == results[2]
    # Over the whole run, less than one step's gradient is lost.
    assert all(float(error) < 0.7 for error, _ in results[0]), results
