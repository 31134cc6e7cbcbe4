"""The small pure rules of commits."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal._elastic.arrays import Arrays
from shoal._elastic.votes import choose_interval
from shoal.torch.elastic._arrays import arrays


@pytest.mark.parametrize(
    ("wanted", "cost", "apart", "chosen"),
    [
        (10, 0.01, math.inf, 10),
        (10, 1, math.inf, 50),
        (10, 0.01, 50, 1),
        (10, 1, 2, 10),
        (0.5, 0.01, 50, 0.5),
        (0, 1, 50, 0),
        (10, 0, 50, 10),
    ],
)
def test_the_interval_follows_a_commits_cost_and_the_rate_of_rollbacks(wanted, cost, apart, chosen):
    assert choose_interval(wanted, cost, apart) == pytest.approx(chosen)


@given(st.integers(1, 20_000), st.integers(0, 3), st.data())
def test_a_digest_notices_any_flipped_bit_and_any_swap(count, offset, data):
    tensor = torch.arange(count + offset, dtype=torch.int16)[offset:]
    before = arrays.digest(tensor)
    assert before == arrays.digest(tensor.clone()) == Arrays().digest(tensor.clone().numpy())
    first, second = (data.draw(st.integers(0, count - 1)) for _ in range(2))
    tensor[[first, second]] = tensor[[second, first]]
    assert (arrays.digest(tensor) == before) == (first == second)
    tensor[[first, second]] = tensor[[second, first]]
    tensor[first] ^= 1 << data.draw(st.integers(0, 14))
    assert arrays.digest(tensor) != before
