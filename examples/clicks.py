"""Predicts clicks with an embedding table on the parameter servers.

    launch -np 4 python examples/clicks.py --mode async
    launch -np 4 --min-np 1 -H a:2,b:2 python examples/clicks.py --export clicks.safetensors

The data is generated, not real. A sample has one id from each of six fields, such as user and
advert. Ids are 64-bit hashes with Zipf's skew, and each has a hidden pull towards a click.
"""

import argparse
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import shoal.torch as hvd
from shoal.torch import elastic, ps

FIELDS, WIDTH = 6, 8
TEST_SAMPLES = 20_000
SETTINGS: dict[str, dict[str, Any]] = {
    "sync": {},
    "async": {},
    "half_async": {"max_merge": 2},
    "geo": {"k_steps": 4},
}


def generate(samples: int) -> tuple[Tensor, Tensor]:
    random = np.random.RandomState(0)
    popularity = random.zipf(1.5, (samples, FIELDS)) * FIELDS + np.arange(FIELDS)
    ids = popularity * np.int64(0x1E3779B97F4A7C15)
    pull = 2 * np.sin(popularity**2 % 1009).sum(1)
    clicks = random.logistic(size=samples) < pull - np.median(pull)
    return torch.from_numpy(ids), torch.from_numpy(clicks).float()


def build_model() -> nn.Module:
    torch.manual_seed(0)
    layers = (
        nn.Flatten(),
        nn.Linear(FIELDS * WIDTH, 32),
        nn.ReLU(),
        nn.Linear(32, 1),
        nn.Flatten(0),
    )
    return nn.Sequential(ps.Embedding(WIDTH, "ids"), *layers)


@elastic.run
def train(state: elastic.TorchState, data: TensorDataset, epochs: int) -> None:
    loader = DataLoader(data, batch_sampler=state.sampler)
    while state.sampler.epoch < epochs:
        for step in state.sampler.steps(loader, state.optimizer):
            state.optimizer.zero_grad()
            for (ids, clicks), weight in step:
                loss = nn.functional.binary_cross_entropy_with_logits(state.model(ids), clicks)
                (loss * weight).backward()
            state.optimizer.step()
            state.step_done()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a click-through model on generated data.")
    parser.add_argument("--mode", choices=SETTINGS, default="sync")
    parser.add_argument("--samples", type=int, default=60_000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--export", metavar="FILE", help="write the model as safetensors")
    options = parser.parse_args()

    hvd.init()
    ids, clicks = generate(TEST_SAMPLES + options.samples)
    data = TensorDataset(ids[TEST_SAMPLES:], clicks[TEST_SAMPLES:])
    sampler = elastic.GlobalBatchSampler(data, batch_size=256)
    steps = options.epochs * sampler.steps_per_epoch
    model = build_model()
    optimizer = ps.DistributedOptimizer(
        torch.optim.Adagrad(model.parameters(), lr=0.1),
        model,
        options.mode,
        lr_schedule=lambda step: max(0, 1 - step / steps),
        **SETTINGS[options.mode],
    )
    train(elastic.TorchState(model, optimizer, sampler=sampler), data, options.epochs)
    if hvd.rank() == 0:
        with torch.no_grad():
            right = (model(ids[:TEST_SAMPLES]) > 0) == clicks[:TEST_SAMPLES].bool()
        print(f"test accuracy: {right.float().mean():.2%} after {optimizer.global_step} steps")
        if options.export:
            ps.export(model, options.export)


if __name__ == "__main__":
    main()
