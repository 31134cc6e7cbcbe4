"""Trains a small convolutional net on scikit-learn's handwritten digits.

    python examples/train.py
    launch -np 16 python examples/train.py

The global batch is the same at any number of ranks, so each run learns the same model, up to
rounding.
"""

import argparse
import math

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from tqdm import tqdm

import shoal.torch as hvd

TEST_IMAGES = 360


def load_data() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The training images and labels, then the test ones."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    test, train = order[:TEST_IMAGES], order[TEST_IMAGES:]
    return images[train], labels[train], images[test], labels[test]


def build_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def train(model: nn.Module, images: Tensor, labels: Tensor, options: argparse.Namespace) -> None:
    adam = torch.optim.Adam(model.parameters())
    # Each rank divides its loss by the global batch size, so the gradients add up to the mean even
    # when the shares are uneven.
    optimizer = hvd.DistributedOptimizer(adam, model.named_parameters(), op=hvd.Sum)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    steps = options.epochs * math.ceil(len(labels) / options.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, total_steps=steps)
    shuffler = torch.Generator().manual_seed(options.seed)

    with tqdm(total=steps, unit="step", disable=hvd.rank() != 0) as progress:
        for epoch in range(1, options.epochs + 1):
            epoch_loss = torch.zeros(())
            for batch in torch.randperm(len(labels), generator=shuffler).split(options.batch_size):
                share = batch[hvd.rank() :: hvd.size()]
                optimizer.zero_grad()
                scores = model(images[share])
                loss = nn.functional.cross_entropy(scores, labels[share], reduction="sum")
                (loss / len(batch)).backward()
                optimizer.step()
                schedule.step()
                epoch_loss += loss.detach()
                progress.update()
            mean_loss = hvd.allreduce(epoch_loss, op=hvd.Sum).item() / len(labels)
            progress.set_postfix(epoch=epoch, loss=f"{mean_loss:.4f}")


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    share = slice(hvd.rank(), None, hvd.size())
    correct = (model(images[share]).argmax(1) == labels[share]).sum()
    return hvd.allreduce(correct, op=hvd.Sum).item() / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small net on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.01, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.epochs, options.batch_size) < 1:
        parser.error("--epochs and --batch-size must be at least 1")

    hvd.init()
    torch.manual_seed(options.seed)
    train_images, train_labels, test_images, test_labels = load_data()
    model = build_model()
    train(model, train_images, train_labels, options)
    result = accuracy(model, test_images, test_labels)
    if hvd.rank() == 0:
        print(f"test accuracy: {result:.2%} on {hvd.size()} rank(s)")


if __name__ == "__main__":
    main()
