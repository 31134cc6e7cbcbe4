"""An epoch's order: at any length, from the first release's states, and after a change."""

import contextlib
import io
import itertools
import pickle
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal.torch as hvd
from shoal._data import orders as _orders
from shoal.torch import elastic
from support.ranks import on_ranks


@given(st.integers(0, 5000), st.integers(), st.integers(0, 9), st.integers(1, 7), st.data())
def test_a_computed_order_has_each_sample_once_however_it_is_asked(length, seed, epoch, step, data):
    whole = _orders.Permutation(length, seed, epoch)(range(length))
    assert sorted(whole) == list(range(length))
    order = _orders.Permutation(length, seed, epoch)
    for _ in range(4):
        start, stop = (data.draw(st.integers(0, length)) for _ in range(2))
        assert order(range(start, stop, step)) == whole[start:stop:step]


def test_a_computed_order_is_well_mixed_and_never_changes():
    length, count = 10**10, 100_000
    first, second = (
        np.array(_orders.Permutation(length, 0, epoch)(range(count))) for epoch in (0, 1)
    )
    for cells in (first * 100 // length, first % 100, np.diff(first) % 100):
        # Chi-squared with 99 degrees of freedom.
        assert 55 < (np.square(np.bincount(cells) - 1000) / 1000).sum() < 160
    for other in (second, np.roll(first, 1), np.arange(count)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.015
    # Stored positions refer to these.
    assert first[:3].tolist() == [1002758905, 2924631616, 6301267894]


@on_ranks(3)
def test_ten_billion_samples_take_little_memory():
    data, position = range(10**10), 7 * 10**9
    expected = _orders.Permutation(len(data), 0, 0)(range(position, position + 30))
    tracemalloc.start()
    batches, singles = elastic.GlobalBatchSampler(data, 30, 4), elastic.ElasticSampler(data)
    batches.load_state_dict(batches.state_dict() | {"position": position})
    singles.load_state_dict(singles.state_dict() | {"processed_num": position})
    assert (len(batches), len(singles), batches.steps_per_epoch) == (3 * 10**8, 10**9, 333_333_334)
    own = itertools.chain.from_iterable(itertools.islice(batches, 3))
    assert list(own) == expected[10 * hvd.rank() :][:10]
    assert list(itertools.islice(singles, 10)) == expected[hvd.rank() :: 3]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e6


@on_ranks(1)
def test_a_run_that_the_first_release_began_keeps_its_order():
    def horovods(epoch):
        random.Random(5 + epoch).shuffle(order := list(range(40)))
        return order

    def numpys(epoch):
        return np.random.RandomState([5, epoch]).permutation(40).tolist()

    def stored(sampler):
        """With only the attributes that the first release had."""
        del sampler._always_lists
        return pickle.loads(pickle.dumps(sampler))

    kinds = [
        (lambda: elastic.ElasticSampler(range(40), seed=5), "processed_num", horovods, list),
        (lambda: elastic.GlobalBatchSampler(range(40), 40, seed=5), "position", numpys, next),
    ]
    for make, key, listed, read in kinds:
        assert read(iter(make())) == listed(0)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_orders, "LONGEST_LIST", 39)
            assert read(iter(make())) == _orders.Permutation(40, 5, 0)(range(40))
            assert read(iter(stored(make()))) == listed(0)
            old, later = make(), make()
            old.load_state_dict({"epoch": 2, key: 7})
            assert read(iter(old)) == listed(2)[7:]
            later.load_state_dict(old.state_dict() | {"epoch": 3, key: 0})
            assert read(iter(later)) == listed(3)
            later.load_state_dict(make().state_dict() | {key: 7})
            assert read(iter(later)) == read(iter(make()))[7:]


@on_ranks(1)
def test_resuming_names_what_has_changed():
    def resume(position, before=None, length=20, **options):
        saved = elastic.GlobalBatchSampler(range(20), 4, **before or {})
        saved.epoch = 1
        sampler = elastic.GlobalBatchSampler(range(length), **{"batch_size": 4} | options)
        sampler.load_state_dict(saved.state_dict() | {"position": position})
        sampler.load_state_dict(sampler.state_dict())  # As the commit before training does.
        with contextlib.redirect_stderr(io.StringIO()) as said:
            return sum(map(len, list(iter(sampler)))), said.getvalue().partition(", but ")[2]

    length, plain = "the dataset's length was 20 and is now", {"shuffle": False}
    assert resume(8) == (12, "")
    assert resume(8, batch_size=5) == (12, "batch_size was 4 and is now 5\n")
    assert resume(0, length=9, seed=1) == (9, f"{length} 9, and seed was 0 and is now 1\n")
    assert resume(20, length=30) == (0, f"{length} 30\n")
    assert resume(8, plain, length=30, **plain) == (22, f"{length} 30\n")
    for arguments, message in [
        ({"length": 30}, f"{length} 30"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        (plain, "shuffle was True and is now False"),
        ({"before": plain, "length": 5, **plain}, f"{length} 5"),
    ]:
        with pytest.raises(hvd.MismatchError, match=f"at sample 8 of epoch 1: {message}"):
            resume(8, **arguments)
    short = elastic.GlobalBatchSampler(range(5), 4)
    short.load_state_dict({"epoch": 0, "position": 8})
    with pytest.raises(hvd.MismatchError, match="length is now only 5"):
        iter(short)
    saved, longer = elastic.ElasticSampler(range(20)), elastic.ElasticSampler(range(30))
    saved.record_batch(0, 4)
    longer.load_state_dict(saved.state_dict())
    with pytest.raises(hvd.MismatchError, match=f"{length} 30"):
        iter(longer)
