"""An ordinary Lightning script. It does not import Shoal, yet goes on when workers are killed.

    launch -np 4 --min-np 1 python examples/lightning_digits.py

It needs `pip install lightning scikit-learn`.
"""

import argparse
from typing import Any

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split


class Digits(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(32, 32, 3, stride=2, padding=1),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 10),
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        accuracy = (self.layers(images).argmax(1) == labels).float().mean()
        self.log("accuracy", accuracy, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    options = parser.parse_args()

    pl.seed_everything(0, verbose=False)
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
    training, held_out = random_split(TensorDataset(images, torch.tensor(labels)), [0.8, 0.2])
    best = pl.callbacks.ModelCheckpoint(monitor="accuracy", mode="max")
    trainer = pl.Trainer(
        max_epochs=options.epochs, gradient_clip_val=1.0, log_every_n_steps=10, callbacks=[best]
    )
    trainer.fit(Digits(), DataLoader(training, 16, shuffle=True), DataLoader(held_out, 64))
    trainer.print(f"accuracy {best.best_model_score:.3f}, saved in {best.best_model_path}")


if __name__ == "__main__":
    main()
