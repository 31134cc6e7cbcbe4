"""A Lightning script that does not import Shoal, for `shoal bench frameworks`.

Each process appends "STEP TIME RANK" to FOLDER/steps-PID after every optimizer step. The main one
saves the weights to FOLDER/start.pt and FOLDER/end.pt.
"""

import argparse
import os
import signal
import time
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

_WIDTH, _CLASSES, _SAMPLES, _WARM_UP = 256, 10, 16_001, 10


class _Classifier(pl.LightningModule):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__()
        self._options, self._noted_step = options, 0
        self._layers = nn.Sequential(
            *(each for _ in range(3) for each in (nn.Linear(_WIDTH, _WIDTH), nn.Tanh())),
            nn.Linear(_WIDTH, _CLASSES),
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        if (kill := f"{self.global_step + 1}:{self.global_rank}") in self._options.kill_at:
            marker = self._options.folder / f"killed-{kill}"
            if not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        loss = nn.functional.cross_entropy(self._layers(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def on_train_batch_start(self, *_: Any) -> None:
        self._noted_step = self.global_step

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step > self._noted_step:
            with (self._options.folder / f"steps-{os.getpid()}").open("a") as file:
                print(self.global_step, time.monotonic(), self.global_rank, file=file)

    def on_train_start(self) -> None:
        if self.global_step == 0:
            self.save_weights("start.pt")

    def configure_optimizers(self) -> Any:
        optimizer, steps = torch.optim.AdamW(self.parameters(), 1e-3), self._options.steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / _WARM_UP, 1 - step / steps)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def save_weights(self, name: str) -> None:
        if self.trainer.is_global_zero:
            flat = nn.utils.parameters_to_vector(self.parameters()).detach()
            torch.save(flat, self._options.folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument(
        "--kill-at", type=lambda text: text.split(","), default=[], metavar="STEP:RANK,..."
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    pl.seed_everything(0, verbose=False)
    inputs = torch.randn(_SAMPLES, _WIDTH)
    data = TensorDataset(inputs, (inputs @ torch.randn(_WIDTH, _CLASSES)).argmax(1))
    model = _Classifier(options)
    trainer = pl.Trainer(
        strategy="ddp",
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_steps=options.steps,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(data, 32, shuffle=True))
    model.save_weights("end.pt")


if __name__ == "__main__":
    main()
