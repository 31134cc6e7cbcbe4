"""Random collectives, submitted in a different order on each rank, against a local reference."""

import random

import torch

import shoal.torch as hvd
from support.ranks import on_ranks
from support.tensors import (
    COMBINE,
    FLOATS,
    SIGNED,
    UNSIGNED,
    assert_same_bits,
    random_tensor,
    reference_allreduce,
)


def random_shape(choices):
    if choices.random() < 0.15:
        return (choices.randrange(3000, 200_000),)
    return tuple(choices.choice([0, 1, 2, 3, 7, 33]) for _ in range(choices.randrange(4)))


def scattered(tensor, choices):
    """The same values, on some ranks in memory that is not contiguous."""
    if choices.random() < 0.75 or tensor.dim() == 0:
        return tensor.clone()
    return torch.stack([tensor, tensor], dim=-1)[..., 1]


def random_request(seed, nodes):
    """Returns a function that submits this rank's part, and the expected result."""
    shared, own = random.Random(seed), random.Random(f"{seed} {hvd.rank()}")
    kind = shared.choice(["allreduce", "allreduce", "broadcast", "allgather"])
    dtype = shared.choice([*FLOATS, *FLOATS, *SIGNED, *UNSIGNED, torch.bool])
    shapes = [random_shape(shared)] * hvd.size()
    if kind == "allgather" and shapes[0]:
        shapes = [(shared.randint(0, shape[0]), *shape[1:]) for shape in shapes]
    inputs = [random_tensor(8 * seed + rank, shape, dtype) for rank, shape in enumerate(shapes)]
    tensor, name, in_place = scattered(inputs[hvd.rank()], own), f"t{seed}", own.random() < 0.5

    if kind == "allgather":
        expected = torch.cat([torch.atleast_1d(each) for each in inputs])
        return lambda: hvd.allgather_async(tensor, name), expected
    if kind == "broadcast":
        root = shared.randrange(hvd.size())
        submit = hvd.broadcast_async_ if in_place else hvd.broadcast_async
        return lambda: submit(tensor, root, name), inputs[root]
    how = (shared.choice(list(COMBINE)), shared.choice([1, 1, 0.3]), shared.choice([1, 1, 2.5]))
    submit = hvd.allreduce_async_ if in_place else hvd.allreduce_async
    return lambda: submit(tensor, None, name, *how), reference_allreduce(inputs, *how, nodes)


@on_ranks(1, 2, 3, 4, 5, "2+1", "1+1", "1+3+1")
def test_results_match_a_local_reference_bit_for_bit():
    order = random.Random(hvd.rank())
    nodes = hvd.allgather_object(hvd.machine_rank())
    for batch in range(25):
        seeds = list(range(40 * batch, 40 * batch + random.Random(batch).randint(1, 40)))
        requests = {seed: random_request(seed, nodes) for seed in seeds}
        order.shuffle(seeds)
        handles = {seed: requests[seed][0]() for seed in seeds}
        order.shuffle(seeds)
        for seed in seeds:
            assert_same_bits(hvd.synchronize(handles[seed]), requests[seed][1], f"seed {seed}")
