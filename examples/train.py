"""Trains a small convolutional net on scikit-learn's handwritten digits.

    python examples/train.py
    launch -np 16 python examples/train.py
    launch -np 16 --min-np 4 --state-dir state python examples/train.py
    launch -np 8 python examples/train.py --optimizer adapt-then-combine

The global batch is the same at any number of ranks, so each run learns the same model, up to
rounding. With --min-np, that holds even if workers are killed on the way. With any optimizer but
allreduce, each rank keeps a model of its own, and averages it with its neighbours'.
"""

import argparse
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import shoal.torch as hvd
from shoal.torch import elastic

TEST_IMAGES = 360
OPTIMIZERS: dict[str, Callable[[torch.optim.Optimizer, nn.Module], torch.optim.Optimizer]] = {
    "allreduce": lambda adam, model: hvd.DistributedOptimizer(adam, model.named_parameters()),
    "adapt-with-combine": hvd.DistributedAdaptWithCombineOptimizer,
    "adapt-then-combine": hvd.DistributedAdaptThenCombineOptimizer,
    "win-put": hvd.DistributedWinPutOptimizer,
    "pull-get": hvd.DistributedPullGetOptimizer,
    "push-sum": hvd.DistributedPushSumOptimizer,
}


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


def build_state(data: TensorDataset, options: argparse.Namespace) -> elastic.TorchState:
    torch.manual_seed(options.seed)
    model = build_model()
    optimizer = OPTIMIZERS[options.optimizer](torch.optim.Adam(model.parameters()), model)
    sampler = elastic.GlobalBatchSampler(data, options.batch_size, seed=options.seed)
    steps = options.epochs * sampler.steps_per_epoch
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, total_steps=steps)
    return elastic.TorchState(model, optimizer, sampler=sampler, schedule=schedule)


@elastic.run
def train(state: elastic.TorchState, data: TensorDataset, epochs: int) -> None:
    """After a fault or a resize this starts again, and the state says where training stands."""
    loader = DataLoader(data, batch_sampler=state.sampler)
    done, steps = state.schedule.last_epoch, state.schedule.total_steps
    with tqdm(initial=done, total=steps, unit="step", disable=hvd.rank() != 0) as progress:
        while state.sampler.epoch < epochs:
            progress.set_postfix(epoch=state.sampler.epoch + 1, ranks=hvd.size())
            for step in state.sampler.steps(loader, state.optimizer):
                state.optimizer.zero_grad()
                for (images, labels), weight in step:
                    loss = nn.functional.cross_entropy(state.model(images), labels)
                    (loss * weight).backward()
                state.optimizer.step()
                state.schedule.step()
                progress.update()
                state.step_done()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((model(images).argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small net on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=64, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.01, help="the peak learning rate")
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="allreduce")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if min(options.epochs, options.batch_size) < 1:
        parser.error("--epochs and --batch-size must be at least 1")

    hvd.init()
    train_images, train_labels, test_images, test_labels = load_data()
    data = TensorDataset(train_images, train_labels)
    state = build_state(data, options)
    train(state, data, options.epochs)
    if options.optimizer != "allreduce":
        hvd.allreduce_parameters(state.model.named_parameters())
    if hvd.rank() == 0:
        result = accuracy(state.model, test_images, test_labels)
        print(f"test accuracy: {result:.2%} on {hvd.size()} rank(s)")


if __name__ == "__main__":
    main()
