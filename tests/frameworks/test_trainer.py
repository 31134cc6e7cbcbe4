"""Hugging Face's Trainer under `launch --min-np`, beside an undisturbed torchrun job."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch

from support.jobs import CHECKOUT, Jobs, wait_until
from support.ranks import logical_nodes

SCRIPT = Path(__file__).with_name("trainer_script.py")
STEPS = 25
ATTACHED = "shoal: attached to Hugging Face's Trainer"
pytestmark = [pytest.mark.xdist_group("trainer"), pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def undisturbed(request, tmp_path_factory):
    """Gives the folder of a kind of training. One job trains all that the chosen tests need."""
    jobs = Jobs(tmp_path_factory.mktemp("torchrun"))
    tests = [each for each in request.session.items if each.module is request.module]
    is_slow = any(each.get_closest_marker("slow") for each in tests)
    kinds = ["tokens", "classes", "lora"] if is_slow else ["tokens"]
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3"]
    try:
        jobs.start(*torchrun, SCRIPT, ".", *kinds).succeed(400)
    finally:
        jobs.clean_up()
    return jobs.folder.joinpath


def launch(jobs, flags, kind, plan):
    preloaded = "trl.trainer.sft_trainer" if kind == "lora" else "transformers.trainer"
    command = ["launch", f"--preload={preloaded}", *flags.split(), "python", SCRIPT, ".", kind]
    return jobs.start(*command, env={"PLAN": json.dumps(plan)})


@functools.cache
def result_in(folder):
    return torch.load(folder / "result", weights_only=False)


def steps_in(folder):
    """Each step that rank 0 saw, with the number of ranks and its process."""
    return [tuple(map(int, line.split())) for line in (folder / "steps").read_text().splitlines()]


def assert_same_weights(folder, reference):
    found, wanted = result_in(folder), result_in(reference)
    moved = (wanted["last"] - wanted["first"]).norm()
    assert (found["last"] - wanted["last"]).norm() < 1e-4 * moved


def assert_same_training(folder, reference):
    assert_same_weights(folder, reference)
    found, wanted = result_in(folder)["history"], result_in(reference)["history"]
    assert [(each["step"], "eval_loss" in each) for each in found] == [
        (each["step"], "eval_loss" in each) for each in wanted
    ]
    names = ("loss", "grad_norm", "learning_rate", "epoch", "num_input_tokens_seen", "total_flos")
    for entry, other in zip(found, wanted, strict=True):
        for name in other.keys() & names:
            assert entry[name] == pytest.approx(other[name], rel=1e-4), (name, entry["step"])
    for pattern in ("checkpoint-*", ".*"):
        assert {each.name for each in folder.glob(pattern)} == {
            each.name for each in reference.glob(pattern)
        }


def test_it_goes_on_through_kills_in_a_step_an_evaluation_and_a_save(jobs, undisturbed):
    reference, folder = undisturbed("tokens"), jobs.folder / "tokens"
    plan = {"substep 2": "kill 0", "step 6": "resize", "evaluation 12": "kill 1"}
    plan |= {"step 13": "resize", "save 24": "kill 0"}
    job = launch(jobs, "-np 3 --min-np 2", "tokens", plan).succeed(400)
    assert_same_training(folder, reference)
    assert result_in(folder)["best"] == f"tokens/checkpoint-{STEPS}"
    steps = steps_in(folder)
    assert [step for step, _, _ in steps] == list(range(1, STEPS + 1))
    assert {size for _, size, _ in steps} == {2, 3}
    # Rank 0's successor keeps its process through the joins and the other kill.
    assert len({process for _, _, process in steps[2:24]}) == 1
    assert job.stderr.count("after a fault, from the survivors'") == 3
    assert job.stderr.count(ATTACHED) == 1
    assert re.search(rf"100%.* {STEPS}/{STEPS}", job.stderr)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classes", "lora"])
def test_other_losses_and_trainers_go_on_with_a_single_rank(jobs, undisturbed, kind):
    reference = undisturbed(kind)
    plan = {"update 2": "kill 0", "step 6": "resize", "substep 10": "kill 2"}
    plan |= {"substep 11": "kill 1", "step 13": "resize", "save 24": "kill 0", "save 20": "kill 0"}
    job = launch(jobs, "-np 3 --min-np 1", kind, plan).succeed(400)
    assert_same_training(jobs.folder / kind, reference)
    assert job.stderr.count("after a fault, from the survivors'") == 4


@pytest.mark.slow
def test_the_node_of_rank_0_drains_and_a_fault_follows_training(jobs, undisturbed):
    reference, folder = undisturbed("tokens"), jobs.folder / "tokens"
    plan = {"step 6": "resize", f"end {STEPS}": "kill 1"}
    job = launch(jobs, f"-H {logical_nodes([1, 2])} --min-np 1", "tokens", plan)
    job.wait_for("waiting for a resize")
    jobs.start("shoal", "drain", "127.0.0.1", f"--job={job.process.pid}").succeed()
    assert "training on 2 ranks after" in job.succeed(400).stderr
    assert_same_training(folder, reference)
    assert [step for step, _, _ in steps_in(folder)] == list(range(1, STEPS + 1))


@pytest.mark.slow
def test_a_stopped_job_resumes_in_mid_epoch_at_other_sizes(jobs, undisturbed):
    reference, folder = undisturbed("classes"), jobs.folder / "classes"
    plan = {"step 7": "stop", "step 13": "stop"}
    for flags in ("-np 3", "-np 1 --min-np 1"):
        job = launch(jobs, f"{flags} --state-dir state", "classes", plan)
        job.wait_for("asking to be stopped")
        job.process.terminate()
        assert job.wait(400) == 75, job.stderr
    job = launch(jobs, "-np 2 --state-dir state", "classes", plan).succeed(400)
    assert "3 ranks x 2 micro-batches x 2 samples" in job.stderr
    assert_same_training(folder, reference)
    sizes = {step: size for step, size, _ in steps_in(folder)}
    assert list(sizes) == list(range(1, STEPS + 1))
    assert (sizes[6], sizes[12], sizes[STEPS]) == (3, 1, 2)


@pytest.mark.slow
def test_it_survives_after_resuming_from_its_own_checkpoint(jobs, undisturbed):
    reference = undisturbed("lora")
    plan = {"checkpoint": str(reference / "checkpoint-8"), "substep 10": "kill 0"}
    launch(jobs, "-np 3 --min-np 2", "lora", plan | {"step 12": "resize"}).succeed(400)
    assert_same_weights(jobs.folder / "lora", reference)
    assert steps_in(jobs.folder / "lora")[0][0] == 9


@pytest.mark.slow
def test_a_set_up_that_it_cannot_follow_is_named_and_restarted(jobs, undisturbed):
    reference = undisturbed("tokens")
    plan = {"options": {"auto_find_batch_size": True}, "substep 2": "kill 1"}
    job = launch(jobs, "-np 3 --min-np 3", "tokens", plan).succeed(400)
    assert "since auto_find_batch_size is set; so a fault restarts every worker" in job.stderr
    assert ATTACHED not in job.stderr
    assert_same_training(jobs.folder / "tokens", reference)
    assert [step for step, _, _ in steps_in(jobs.folder / "tokens")][:4] == [1, 2, 1, 2]


@pytest.mark.slow
def test_the_flag_turns_it_off_and_one_line_turns_it_on(jobs):
    source = """
    from transformers import Trainer, TrainingArguments
    TrainingArguments(use_cpu=True).device
    print(hasattr(Trainer.train, "__wrapped__"), torch.distributed.get_backend())
    """
    for first, wanted in [("", "False gloo"), ("shoal.torch.elastic.attach()", "True shoal")]:
        script = f"\n    import torch, shoal.torch.elastic\n    {first}{source}"
        assert jobs.launch(1, script, "--min-np=1", "--no-attach").succeed().lines(0) == [wanted]


@pytest.mark.slow
def test_the_example_learns_through_the_death_of_rank_0(jobs):
    flags = ["--steps", "6", "--batch-size", "1", "--accumulation", "1", "--context", "16"]
    example = CHECKOUT / "examples/trainer_finetune.py"
    job = jobs.start("launch", "-np", "2", "--min-np", "1", "python", example, *flags)
    wait_until(
        lambda: job.stdout.count("'loss'") > 1 or job.process.poll(), lambda: job.stderr, 400
    )
    job.worker(0).kill()
    assert "after a fault" in job.succeed(400).stderr
    losses = [float(each) for each in re.findall(r"'eval_loss': '(.*?)'", job.stdout)]
    assert losses[-1] < losses[0]
    assert (jobs.folder / "tuned/model.safetensors").exists()
