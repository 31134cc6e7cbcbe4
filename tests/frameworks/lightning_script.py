"""A Lightning script that knows nothing of Shoal. Its one argument is a JSON object of options.

Each of the `faults` waits for the one before, and then kills a rank, or runs a command, at the
first chance on so many ranks. Steps are slow while the job has another size.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

OPTIONS = json.loads(sys.argv[1])
pl = importlib.import_module(OPTIONS.get("package", "lightning.pytorch"))
FAULTS = OPTIONS.get("faults", [])
FOLDER = Path(OPTIONS["folder"])
FOLDER.mkdir(exist_ok=True)
WORDS = 50
IS_LATE = os.environ.get("SHOAL_ELASTIC") == "late"


def note(**facts):
    with (FOLDER / "notes").open("a") as file:
        file.write(json.dumps({"pid": os.getpid(), **facts}) + "\n")


def next_fault():
    return next((each for n, each in enumerate(FAULTS) if not (FOLDER / f"{n}.done").exists()), {})


def chance(trainer, place):
    fault = next_fault()
    is_here = (fault.get("place"), fault.get("size")) == (place, trainer.world_size)
    is_due = trainer.global_step >= fault.get("step", 0)
    if is_here and is_due and trainer.global_rank == fault.get("rank", 0):
        note(fault=place, step=trainer.global_step)
        (FOLDER / f"{FAULTS.index(fault)}.done").touch()
        if "command" not in fault:
            os.kill(os.getpid(), signal.SIGKILL)
        subprocess.Popen(fault["command"], shell=True, start_new_session=True)


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def sentences(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 12, (count,), generator=generator).tolist()
    starts = torch.randint(WORDS, (count,), generator=generator)
    return [(start + 3 * torch.arange(n)) % WORDS for start, n in zip(starts, lengths, strict=True)]


def pad(rows):
    return {"tokens": nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)}


class Trap:
    """Lets a rank die while its checkpoint is being written."""

    def __init__(self, trainer):
        self.trainer = trainer

    def __reduce__(self):
        chance(self.trainer, "save")
        return set, ()


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        # Above 2 MiB, Shoal keeps no copy from which an update could be undone.
        self.layers = nn.Sequential(
            nn.Embedding(OPTIONS.get("rows", 40_000), 16), nn.Tanh(), nn.Linear(16, WORDS)
        )
        self.register_buffer("average", torch.zeros(WORDS))
        self.tokens, self.seen = torchmetrics.CatMetric(), torchmetrics.SumMetric()
        self.losses, self.validated = [], []
        self.scale = 1.0

    def prepare_data(self):
        (FOLDER / "prepared").touch()

    def forward(self, batch):
        logits = self.layers(batch["tokens"][:, :-1].clamp(min=0)) * batch.get("gain", 1)
        return nn.functional.cross_entropy(logits.transpose(1, 2), batch["tokens"][:, 1:])

    def training_step(self, batch, batch_idx):
        time.sleep(OPTIONS.get("pause", 0.03))
        loss = self(batch) * self.scale
        self.losses.append(loss.detach())
        self.tokens.update((batch["tokens"] >= 0).sum(1))
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
        if batch_idx == 0:
            self.log("first_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        if batch_idx % 2:
            chance(self.trainer, "step")
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        batch["gain"] = torch.tensor(1.5)
        if (size := next_fault().get("size", 0)) > self.trainer.world_size:
            (FOLDER / "open").touch()
            wait_for(lambda: len([each for each in FOLDER.glob("*.ready") if lives(each)]) >= size)
        if size not in (0, self.trainer.world_size):
            time.sleep(0.2)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["loss"] > 0
        self.average.lerp_(self.layers[2].bias.detach(), 0.1)
        if self.trainer.is_global_zero:
            note(step=self.global_step, size=self.trainer.world_size, time=time.time())

    def on_train_start(self):
        (FOLDER / f"{os.getpid()}.ready").touch()
        if "checkpoint" in OPTIONS:  # Lightning leaves this out when it resumes in mid-epoch.
            self.on_train_epoch_start()

    def on_train_epoch_start(self):
        self.scale = 0.95**self.current_epoch
        self._epoch = self.current_epoch

    def on_train_epoch_end(self):
        assert self._epoch == self.current_epoch
        # Rank 0's progress bar has reduced these already, so they must come before other metrics.
        assert self.trainer.callback_metrics["loss_epoch"] > 0
        assert torch.stack(self.losses).mean() > 0
        assert self.tokens.compute().min() >= 2
        self.losses.clear()
        self.tokens.reset()
        if next_fault().get("size", 0) <= self.trainer.world_size:
            chance(self.trainer, "epoch")

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self(batch), sync_dist=True)
        self.seen.update(len(batch["tokens"]))
        self.validated.append(batch_idx)
        if batch_idx == 1 and not self.trainer.sanity_checking:
            chance(self.trainer, "validation")

    def on_validation_epoch_end(self):
        assert len(set(self.validated)) == len(self.validated)
        self.log("seen", self.seen.compute(), sync_dist=True, reduce_fx="max")
        self.seen.reset()
        self.validated.clear()

    def test_step(self, batch):
        self.log("test_loss", self(batch), sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["trap"] = Trap(self.trainer)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, eps=1e-4)
        total = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 4, 1 - step / total)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def lives(file):
    return Path(f"/proc/{file.stem}/fd/0").exists()


def fit(model, held_out):
    data = sentences(79, 0)  # On 3 ranks: 7 batches, of which the last is short and padded.
    order = {"shuffle": True}
    if OPTIONS.get("weighted"):
        order = {"sampler": WeightedRandomSampler(list(map(len, data)), len(data))}
    size = 12 // int(os.environ["WORLD_SIZE"]) if OPTIONS.get("divides") else 4
    loader = DataLoader(data, size, collate_fn=pad, **order, **OPTIONS.get("loader", {}))
    callbacks = [
        pl.callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True),
        pl.callbacks.ModelCheckpoint(filename="every-{step}", every_n_train_steps=5, save_top_k=-1),
        pl.callbacks.EarlyStopping("val_loss", min_delta=100, patience=OPTIONS["epochs"] - 1),
    ]
    if OPTIONS.get("averaged"):
        callbacks += [pl.callbacks.WeightAveraging(), pl.callbacks.TQDMProgressBar()]
    trainer = pl.Trainer(
        default_root_dir=FOLDER,
        max_epochs=OPTIONS["epochs"] + 2,
        max_time="01:00:00:00",
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        log_every_n_steps=1,
        callbacks=callbacks,
        **OPTIONS.get("trainer", {}),
    )
    if OPTIONS.get("evaluates"):
        assert trainer.validate(model, held_out, verbose=False)[0]["val_loss"] > 0
        assert trainer.predict(model, held_out)
    trainer.fit(model, loader, held_out, ckpt_path=OPTIONS.get("checkpoint"))
    return trainer


if OPTIONS.get("attaches"):
    importlib.import_module("shoal.torch.elastic").attach()
if IS_LATE:
    wait_for(lambda: next_fault().get("size", 9) > 1 and (FOLDER / "open").exists())
pl.seed_everything(1, verbose=False)
model, held_out = Model(), DataLoader(sentences(60, 1), 4, collate_fn=pad)
first = {name: each.clone() for name, each in model.state_dict().items()}
trainer = fit(model, held_out)
last = {name: each.clone() for name, each in model.state_dict().items()}
if trainer.is_global_zero:
    torch.save({"first": first, "last": last, "steps": trainer.global_step}, FOLDER / "result")
if OPTIONS.get("evaluates"):
    note(**trainer.test(dataloaders=held_out, ckpt_path="best", verbose=False)[0])
if OPTIONS.get("fits_again"):
    trainer.fit_loop.max_epochs += 1
    trainer.should_stop, trainer.callbacks = False, []
    trainer.fit(model, DataLoader(sentences(80, 2), 4, collate_fn=pad))
    note(batches=trainer.num_training_batches)
