"""The page's whole scripts print what it shows, also through kills and resizes."""

import shlex

import pytest

from manual.pages import code_blocks
from shoal.torch.elastic._meshes import is_torch_known
from support.jobs import CHECKOUT

PAGE = CHECKOUT / "docs/distributed.md"
SCRIPTS = [each for each in code_blocks(PAGE, "python") if "@elastic.run" in each]
RUNS = [each for each in code_blocks(PAGE, "console") if each.startswith("$ launch")]
pytestmark = pytest.mark.parametrize(
    ("script", "run"), list(zip(SCRIPTS, RUNS, strict=True)), ids=["DDP", "FSDP2"]
)

# Rank 0 dies in mid-step, and so does its successor. Later, the job waits until it is whole again.
FAULTS = """
import os, time
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook
from shoal.torch.elastic import TorchState

def die(*_):
    if sampler.epoch >= 1 and dist.get_rank() == 0 and not os.path.exists("second"):
        open("second" if os.path.exists("first") else "first", "w").close()
        os.kill(os.getpid(), 9)

def end_step(state, step_done=TorchState.step_done):
    step_done(state)
    while sampler.epoch >= 3 and dist.get_world_size() < 3:
        time.sleep(0.05)
        state.check_host_updates()

register_optimizer_step_pre_hook(die)
TorchState.step_done = end_step
"""


def start(jobs, script, run, *flags):
    launch, *arguments = shlex.split(run.splitlines()[0].removeprefix("$ "))
    (jobs.folder / arguments[-1]).write_text(script)
    return jobs.start(launch, *flags, *arguments)


@pytest.mark.slow
def test_undisturbed(jobs, script, run):
    assert start(jobs, script, run).succeed().stdout == run.partition("\n")[2]


def test_through_two_kills(jobs, script, run):
    job = start(jobs, FAULTS + script, run, "--preload=torch,torch._dynamo").succeed()
    assert job.stderr.count("killed by SIGKILL") == 2
    assert "starts again" not in job.stderr or not is_torch_known()
    assert "training on 3 ranks" in job.stderr
    assert job.stdout.partition(":")[2] == run.partition("<stdout>:")[2]
