"""Small blocking calls, which the core serves by itself if it can."""

import copy
import inspect
import itertools
import pickle
import time

import numpy as np
import psutil
import pytest
import torch

import shoal.torch as hvd
from support.ranks import on_ranks
from support.tensors import assert_same_bits

DTYPES = [torch.bool, torch.uint16, torch.int64, torch.bfloat16, torch.float8_e5m2]
SHORTENED = ["allreduce", "allreduce_", "allgather", "alltoall", "reducescatter"]


@on_ranks(2, 3)
def test_small_parts_are_dealt_alike_whether_or_not_ranks_come_together():
    """Those that come together take the express lane, if each has a core."""
    size, rank = hvd.size(), hvd.rank()
    for turn in range(300):
        everyones = [
            torch.arange(2.0 * size * (turn % 5 + 1)).view(-1, 2) * r + turn for r in range(size)
        ]
        parts = [each.chunk(size)[rank] for each in everyones]
        time.sleep(0.001 * (turn % 50 == rank))
        assert torch.equal(hvd.alltoall(everyones[rank]), torch.cat(parts))
        assert torch.equal(hvd.reducescatter(everyones[rank], op=hvd.Sum), sum(parts))
        assert torch.equal(hvd.reducescatter(everyones[rank]), sum(parts) / size)
    for _ in range(20):
        with pytest.raises(hvd.MismatchError):
            hvd.reducescatter(torch.ones(size * (1 + rank)))


@on_ranks(2, 3)
def test_small_allreduces_are_alike_whichever_way_each_rank_takes():
    size, rank = hvd.size(), hvd.rank()
    for turn in range(300):
        own, name = torch.full((turn % 7 + 1,), float(rank + turn)), [None, "a\0b"][turn % 2]
        op, total = [None, hvd.Sum][turn % 4 // 2], sum(range(size)) + size * turn
        # The last two are kept from the short way, and the first of them only looks positive.
        tensor = [own, own, torch._neg_view(-own), torch.nn.Parameter(own, False)][
            (turn + rank) % 4
        ]
        reduce = hvd.allreduce_ if (turn + rank) % 3 else hvd.allreduce
        result = reduce(tensor, name=name, op=op)
        assert (result is tensor) == (reduce == hvd.allreduce_)
        assert torch.equal(result, torch.full_like(own, total if op else total / size))
    with pytest.raises(TypeError, match="name must be a string"):
        hvd.allreduce_(own, name=3)
    with pytest.raises(ValueError, match="op must be"):
        hvd.allreduce_(own, op=2**20)


@on_ranks(2, 3)
def test_small_broadcasts_are_alike_whichever_way_each_rank_takes():
    size, rank = hvd.size(), hvd.rank()
    for turn in range(300):
        own, root = torch.full((turn % 7, 2), rank + turn).to(DTYPES[turn % 5]), turn % size
        kept = own.clone()
        broadcast = hvd.broadcast_ if (turn + rank) % 3 else hvd.broadcast
        # The last is kept from the short way.
        way = (turn + rank) % 4
        result = (
            broadcast(own, root)
            if way < 2
            else broadcast(own, root_rank=[root, np.int8(root)][way - 2])
        )
        assert (result is own) == (broadcast == hvd.broadcast_)
        assert_same_bits(result, torch.full(own.shape, root + turn).to(own.dtype))
        assert_same_bits(own, result if result is own else kept)
    for _ in range(20):
        with pytest.raises(hvd.MismatchError, match="root"):
            hvd.broadcast_(own, rank)


@on_ranks(2)
def test_results_keep_their_dtype_and_shape_and_are_ordinary_tensors():
    shapes = [(2,), (4, 3), (2, 1, 5), (2,) * 8, (2, *[1] * 8)]
    for dtype, shape, _ in itertools.product(DTYPES, shapes, range(5)):
        whole = torch.arange(2.0 * torch.Size(shape).numel()).view(2, *shape).to(dtype)
        # It does not start where its storage does, on rank 1.
        own = whole[hvd.rank()]
        assert_same_bits(hvd.allgather(own), whole.flatten(0, 1))
        dealt = torch.cat([each.chunk(2)[hvd.rank()] for each in whole])
        assert_same_bits(hvd.alltoall(own), dealt)
    for _ in range(50):
        assert hvd.allgather(torch.tensor(hvd.rank())).tolist() == [0, 1]
        uneven = hvd.allgather(torch.full((3 * hvd.rank(), 2), 5.0))
        assert pickle.loads(pickle.dumps(uneven)).tolist() == [[5, 5]] * 3
        uneven.requires_grad_().square().sum().backward()
        assert uneven.grad.tolist() == [[10, 10]] * 3
        for reduce in (hvd.allreduce, hvd.reducescatter):
            assert len(reduce(torch.ones(2)).resize_(1000)) == 1000


@on_ranks(2)
def test_results_outlive_later_calls_and_are_freed():
    kept = [hvd.alltoall(torch.full((512,), turn)) for turn in range(100)]
    own, before = torch.ones(1024), psutil.Process().memory_info().rss
    for _ in range(10_000):
        hvd.alltoall(own), hvd.allgather(own), hvd.reducescatter(own), hvd.allreduce(own)
    assert psutil.Process().memory_info().rss - before < 10 << 20
    assert [each.unique().item() for each in kept] == [*range(100)]


@on_ranks(2)
def test_no_argument_is_overlooked():
    alone = [hvd.add_process_set([rank]) for rank in range(2)]
    own, mine = torch.full((2,), 1.0 + hvd.rank()), {"process_set": alone[hvd.rank()]}
    for _ in range(50):
        assert hvd.allreduce(own, None, "a", hvd.Compression.none, hvd.Max)[0] == 2
        assert hvd.allreduce(own, prescale_factor=float("1"), op=hvd.Product)[0] == 2
        assert hvd.allreduce(own, prescale_factor=2.0)[0] == 3
        assert hvd.allreduce(tensor=own, postscale_factor=4)[0] == 6
        assert hvd.allreduce_(own.clone(), None, None, hvd.Sum, 1.0, 3.0)[0] == 9
        assert hvd.reducescatter(own, postscale_factor=2.0).tolist() == [3]
        assert hvd.alltoall(own, [2, 0])[0].tolist() == [[1, 1, 2, 2], []][hvd.rank()]
        for name in SHORTENED:
            assert torch.equal(getattr(hvd, name)(own, **mine), own)
        assert torch.equal(hvd.broadcast(own, hvd.rank(), **mine), own)
        assert hvd.broadcast(own.clone().requires_grad_(), 0).requires_grad
        for call in (hvd.allreduce, hvd.allgather, hvd.alltoall, hvd.reducescatter):
            assert call(own.clone().requires_grad_()).requires_grad
            assert torch.equal(call(torch._neg_view(-own)), call(own))
    for each in alone:
        hvd.remove_process_set(each)


@on_ranks(1, 2)
def test_a_wrong_call_raises_as_any_function_would():
    own = torch.ones(2)
    for call, error, words in [
        (lambda: hvd.allgather(), TypeError, "missing 1 required"),
        (lambda: hvd.allgather(own, None, name="a"), TypeError, "multiple values"),
        (lambda: hvd.allgather(own, op=hvd.Sum), TypeError, "unexpected keyword"),
        (
            lambda: hvd.allreduce_(own, None, None, None, 1.0, 1.0, hvd.global_process_set, False),
            TypeError,
            "positional arguments",
        ),
        (lambda: hvd.allgather(own, name="\ud800"), UnicodeEncodeError, "surrogates"),
        (lambda: hvd.reducescatter(own, op=hvd.Max), ValueError, "takes op=Average or"),
        (lambda: hvd.allreduce(own, op=256 + hvd.Sum), ValueError, "op must be"),
        (lambda: hvd.broadcast_(own), TypeError, "missing 1 required"),
        (lambda: hvd.broadcast(own, -1), ValueError, "root_rank"),
        (lambda: hvd.broadcast(own, 2), ValueError, "root_rank"),
        (lambda: hvd.alltoall(own[0]), ValueError, "at least one dimension"),
    ]:
        with pytest.raises(error, match=words):
            call()
    hvd.suspend()
    with pytest.raises(ValueError, match="suspended"):
        hvd.allreduce(own)
    hvd.resume()


@on_ranks(2)
def test_they_can_be_called_from_compiled_code():
    @torch.compile(backend="eager")
    def work(own):
        summed = hvd.allreduce_(hvd.allreduce(own + 1, op=hvd.Sum) * 2)
        return hvd.allgather(hvd.reducescatter(hvd.alltoall(summed) + 1)) * 2

    for turn in range(3):
        assert work(torch.full((2,), float(turn))).tolist() == [8 * turn + 10] * 2


@pytest.mark.parametrize("name", [*SHORTENED, "broadcast", "broadcast_"])
def test_they_pass_for_functions(name):
    function = getattr(hvd, name)
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    assert inspect.isroutine(function)
    assert function.__name__ == name
    assert function.__doc__ == inspect.unwrap(function).__doc__
    assert next(iter(inspect.signature(function).parameters)) == "tensor"
