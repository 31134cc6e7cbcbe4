import numpy as np
import pytest
import torch

import shoal.numpy as sh
import shoal.torch as hvd
from support.ranks import on_ranks


@on_ranks(1, 3, "2+1", "3 mpi")
def test_every_numeric_dtype():
    for code in [*"?bhilqBHILQefdFD", ">f4"]:
        for shape in [(), (0, 2), (3, 2), (70_000,)]:
            everyone = [
                np.asarray(np.random.default_rng(rank).integers(0, 4, shape)).astype(code)
                for rank in range(sh.size())
            ]
            ours = everyone[sh.rank()]
            results = [
                (sh.allreduce(ours, op=sh.Sum), np.sum(everyone, axis=0)),
                (sh.wait(sh.allreduce_async(ours, op=sh.Product)), np.prod(everyone, axis=0)),
                (sh.allgather(ours), np.concatenate([np.atleast_1d(a) for a in everyone])),
                (sh.broadcast_(ours.copy(), sh.size() - 1), everyone[-1]),
            ]
            for actual, expected in results:
                np.testing.assert_array_equal(
                    actual, np.asarray(expected).astype(code), strict=True
                )


@on_ranks(2, "2 gloo-workers")
def test_views_lists_and_read_only_arrays():
    whole = np.ones((3, 4))
    column = whole[:, ::2]
    assert sh.allreduce_(column, op=sh.Sum) is column
    assert whole.tolist() == [[2, 1, 2, 1]] * 3
    assert sh.allreduce([1.0, sh.rank()]).tolist() == [1, 0.5]
    assert sh.allreduce(np.float32(sh.rank())) == 0.5
    frozen = np.frombuffer(bytes([sh.rank()]), np.uint8)
    assert sh.allgather(frozen).tolist() == [0, 1]
    with pytest.raises(ValueError, match="needs a writable array"):
        sh.allreduce_(frozen)


@on_ranks(2)
def test_other_dtypes_move_but_do_not_reduce():
    for dtype in ["U3", "datetime64[s]", [("a", "i4"), ("b", "f8")], np.longdouble]:
        everyone = np.arange(4).astype(dtype).reshape(2, 2)
        np.testing.assert_array_equal(sh.allgather(everyone[sh.rank()]), everyone.ravel())
        assert sh.broadcast(everyone[sh.rank(), 0, ...], 1) == everyone[1, 0]
        with pytest.raises(ValueError, match="allreduce does not support dtype"):
            sh.allreduce(everyone)
    with pytest.raises(ValueError, match="use broadcast_object"):
        sh.broadcast(np.array([{}]), 0)


@on_ranks(2, "2 gloo-workers")
def test_an_array_matches_a_tensor():
    if sh.rank() == 0:
        assert sh.allreduce(np.full(3, 1, np.float32), name="x").tolist() == [2] * 3
    else:
        assert hvd.allreduce(torch.full((3,), 3.0), name="x").tolist() == [2] * 3


@on_ranks(3, "2+1")
def test_adasum_adds_orthogonal_arrays_and_averages_parallel_ones():
    for dtype in (np.float16, np.float64):
        axes, same = np.eye(3, dtype=dtype), np.full((2, 3), 300, dtype)
        for ours, expected in [(axes[sh.rank()], axes.sum(0)), (same, same)]:
            np.testing.assert_array_equal(sh.allreduce(ours, op=sh.Adasum), expected, strict=True)
