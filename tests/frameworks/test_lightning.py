"""Lightning's Trainer in a script that does not import Shoal, against undisturbed torchrun."""

import csv
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal.torch._integrations.lightning.batches import plan
from support.jobs import CHECKOUT

pytestmark = pytest.mark.timeout(400)
SCRIPT = Path(__file__).with_name("lightning_script.py")
# So few rows make a model that bookmarks copy whole.
WORDS = 50
# For `shoal` commands, which find the job by its launcher.
JOB = "--job $(cat launcher)"


class Run:
    def __init__(self, jobs, name, flags, env=None, **options):
        """With no flags, it is torchrun's."""
        self.folder = jobs.folder / name
        package = options.get("package", "lightning.pytorch")
        command = ["launch", f"--preload={package}", *flags.split(), "python"]
        if not flags:
            command = ["torchrun", "--standalone", "--nproc-per-node=3"]
            options |= {"pause": 0, "trainer": {"devices": 3, **options.get("trainer", {})}}
        self.job = jobs.start(*command, SCRIPT, json.dumps({"folder": name, **options}), env=env)
        (jobs.folder / "launcher").write_text(str(self.job.process.pid))

    def succeed(self):
        self.job.succeed()
        assert "Traceback" not in self.job.stderr
        return self

    def notes(self, key):
        notes = map(json.loads, (self.folder / "notes").read_text().splitlines())
        return [each for each in notes if key in each]

    def sizes(self):
        return {each["size"] for each in self.notes("size")}

    def files(self):
        logs = self.folder / "lightning_logs"
        return sorted(str(each.relative_to(logs)) for each in logs.rglob("*"))

    def logged(self, key):
        with (self.folder / "lightning_logs/version_0/metrics.csv").open() as file:
            return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row[key]}

    def assert_matches(self, reference, but_for=None):
        ours, theirs = (torch.load(each.folder / "result") for each in (self, reference))
        assert ours["steps"] == theirs["steps"]
        theirs["last"].pop(but_for, None)
        for name, last in theirs["last"].items():
            moved = torch.dist(last, theirs["first"][name])
            assert torch.dist(ours["last"][name], last) < 1e-4 * moved, name


def kill(place, size, step=0, rank=0, **more):
    return {"place": place, "size": size, "step": step, "rank": rank, **more}


def order(command, size, step=0, **more):
    return kill("step", size, step, command=command, **more)


counts = st.integers(1, 9)


@given(st.integers(0, 9), counts, counts, counts, counts)
def test_each_step_has_the_starting_sizes_batches(first, count, accumulate, start_size, size):
    positions = range(first, first + count)
    plans = [list(plan(positions, accumulate, start_size, size, rank)) for rank in range(size)]
    for step in {position // accumulate for position in positions}:
        within = [each for each in positions if each // accumulate == step]
        numbers = []
        for own in plans:
            assert own[within[0] - first]
            turns = [turn for position in within for turn in own[position - first]]
            assert [each.ends_step for each in turns] == [False] * (len(turns) - 1) + [True]
            numbers += [each.number for each in turns if each.weight]
        assert sorted(numbers) == list(range(within[0] * start_size, (within[-1] + 1) * start_size))


@pytest.mark.slow
def test_a_default_trainer_matches_torchrun_through_kills_and_joins(jobs):
    options = {"epochs": 9, "evaluates": True}
    reference = Run(jobs, "reference", "", **options)
    faults = [
        kill("step", 3, step=2),
        kill("validation", 2),
        kill("step", 1, step=9, command="true"),
        kill("save", 3, step=9),
        kill("save", 3, step=20),
        order(f"shoal resize 7 {JOB}", 3),
        kill("epoch", 7, rank=2),
    ]
    flags = "-np 3 --min-np 1 --max-np 7 --commit-interval 1000"
    run = Run(jobs, "run", flags, faults=faults, **options).succeed()
    run.assert_matches(reference.succeed())
    assert len(run.notes("fault")) == len(faults)
    assert run.sizes() >= {1, 2, 3, 7}
    assert run.job.stderr.count("attached to Lightning's Trainer, so") == 1
    assert run.files() == reference.files()
    assert run.logged("loss_step").keys() == reference.logged("loss_step").keys()
    assert run.logged("val_loss") == pytest.approx(reference.logged("val_loss"), rel=0.05)
    assert set(run.logged("seen").values()) <= {60, 63}
    assert "Epoch 8/10" in run.job.stdout
    assert len({each["test_loss"] for each in run.notes("test_loss")}) == 1
    assert all(torch.load(each, weights_only=False) for each in run.folder.rglob("*.ckpt"))


@pytest.mark.slow
def test_the_other_package_matches_through_a_drain_with_workers_and_averaged_weights(jobs):
    options = {
        "package": "pytorch_lightning",
        "epochs": 20,
        "weighted": True,
        "averaged": True,
        "rows": WORDS,
        "loader": {"num_workers": 1, "persistent_workers": True},
        "trainer": {"strategy": "ddp", "val_check_interval": 3, "max_steps": 22},
    }
    reference = Run(jobs, "reference", "", **options).succeed()
    faults = [
        order(f"shoal drain 127.0.0.1 {JOB}", 3, step=1),
        kill("validation", 2),
        kill("step", 2, step=14, rank=1),
    ]
    flags = "-np 3 --min-np 1 -H 127.0.0.1:1,127.0.0.2:2"
    run = Run(jobs, "run", flags, faults=faults, **options).succeed()
    run.assert_matches(reference)
    assert len(run.notes("fault")) == len(faults)
    assert run.files() == reference.files()


@pytest.mark.slow
def test_a_snapshot_and_a_checkpoint_each_resume_in_mid_epoch(jobs):
    options = {"epochs": 4, "divides": True}
    reference = Run(jobs, "reference", "", **options).succeed()
    options |= {"faults": [order("kill $(cat launcher)", 3, step=4)], "pause": 0.1}
    first = Run(jobs, "run", "-np 3 --state-dir state", **options)
    assert first.job.wait() == 75, first.job.stderr
    stopped_at = first.notes("size")[-1]["step"]
    flags = "-np 2 --state-dir state --no-attach"
    run = Run(jobs, "run", flags, attaches=True, fits_again=True, **options).succeed()
    run.assert_matches(reference)
    assert min(each["step"] for each in run.notes("size") if each["size"] == 2) >= stopped_at - 1
    assert set(reference.files()) <= set(run.files())
    assert not (run.folder / "lightning_logs/version_1").exists()
    assert run.logged("loss_step").keys() >= reference.logged("loss_step").keys()
    assert "only the script's first fit is protected" in run.job.stderr
    assert {each["batches"] for each in run.notes("batches")} == {10}

    checkpoint = str(next(reference.folder.rglob("every-step=5.ckpt")))
    faults = [kill("step", 3, step=6), kill("step", 3, step=9)]
    run = Run(jobs, "again", "-np 3 --min-np 1", epochs=4, checkpoint=checkpoint, faults=faults)
    # Lightning saves before it calls the hook that updates this buffer.
    run.succeed().assert_matches(reference, but_for="average")
    assert len(run.notes("fault")) == len(faults)


@pytest.mark.slow
def test_an_unsupported_set_up_says_so_and_restarts(jobs):
    options = {"epochs": 2, "trainer": {"use_distributed_sampler": False}}
    run = Run(jobs, "run", "-np 2 --min-np 2", faults=[kill("step", 2)], **options)
    run.job.succeed()
    assert "not attached to Lightning's Trainer, since its training data is" in run.job.stderr
    assert len(list(run.folder.glob("*.ready"))) == 4


@pytest.mark.slow
def test_an_untested_version_does_not_train_a_model_on_each_rank(jobs):
    (metadata := jobs.folder / "newer/lightning-9.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: lightning\nVersion: 9.0\n")
    run = Run(jobs, "run", "-np 2 --min-np 2", {"PYTHONPATH": str(metadata.parent)}, epochs=2)
    assert run.job.wait() == 1
    assert "not attached to Lightning's Trainer, since lightning is 9.0" in run.job.stderr
    assert "each of 2 ranks would train a model of its own" in run.job.report


@pytest.mark.slow
def test_the_example_learns(jobs):
    script = CHECKOUT / "examples/lightning_digits.py"
    launch = ["launch", "-np", "2", "--min-np", "1", "--preload=lightning.pytorch"]
    job = jobs.start(*launch, "python", script, "--epochs=5").succeed()
    assert "attached to Lightning's Trainer, so" in job.stderr
    assert float(job.stdout.rpartition("accuracy ")[2].partition(",")[0]) > 0.9
