"""Streaming DiLoCo in one process, with plain torch, and a small problem to run it on."""

import copy

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(8, 70), nn.Tanh(), nn.Linear(70, 70), nn.Tanh(), nn.Linear(70, 1)
    )


def inner(model):
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)


def rows(step, rank, count=4):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def loss_of(model, batch):
    return (model(batch) - batch.mean(1, keepdim=True)).square().mean()


def flat(parameters):
    return parameters_to_vector(parameters).detach().clone()


def quantized(values, bits):
    if bits == 32:
        return values
    blocks = nn.functional.pad(values, (0, -len(values) % 128)).view(-1, 128)
    step = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return ((blocks / step).round() * step).flatten()[: len(values)]


def add(parameters, change):
    for each, own in zip(parameters, change.split([p.numel() for p in parameters]), strict=True):
        each.data += own.view_as(each)


def step_replica(model, optimizer, ranks, step):
    optimizer.zero_grad()
    sum(loss_of(model, rows(step, rank)) / len(ranks) for rank in ranks).backward()
    optimizer.step()


def train(replicas, fragments, steps, sync_every, delay, lr, momentum, bits, samples):
    """`replicas` are lists of ranks, and `fragments` of parameters' numbers.

    Returns each replica's weights, and the shared ones.
    """
    shared = build()
    models = [copy.deepcopy(shared) for _ in replicas]
    optimizers = list(map(inner, models))
    weights = torch.tensor([float(sum(map(samples, ranks))) for ranks in replicas])

    def part(model, fragment):
        return [list(model.parameters())[number] for number in fragments[fragment]]

    velocity, remainder, sent = ([0] * len(fragments) for _ in range(3))
    due = {}

    def finish(fragment):
        mean = (weights / weights.sum()) @ sent[fragment]
        if len(replicas) > 2:
            exact = mean + remainder[fragment]
            mean = quantized(exact, bits)
            remainder[fragment] = exact - mean
        velocity[fragment] = momentum * velocity[fragment] + mean
        change = -lr * (mean + momentum * velocity[fragment])
        add(part(shared, fragment), change)
        for model, own in zip(models, sent[fragment], strict=True):
            add(part(model, fragment), change + own)

    for step in range(1, steps + 1):
        list(map(step_replica, models, optimizers, replicas, [step] * len(models)))
        if step in due:
            finish(due[step])
        for fragment in range(len(fragments)):
            if step % sync_every == (fragment + 1) * sync_every // len(fragments) % sync_every:
                progress = (flat(part(shared, fragment)) - flat(part(m, fragment)) for m in models)
                sent[fragment] = torch.stack([quantized(each, bits) for each in progress])
                due[step + delay] = fragment
                if not delay:
                    finish(fragment)
    return [flat(each.parameters()) for each in models], flat(shared.parameters())
