import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.torch._integrations.dealing import Pass, deal

counts = st.integers(1, 12)


@given(counts, counts, counts)
def test_each_micro_batch_counts_once_at_any_size(positions, start_size, size):
    dealt = [deal(positions, start_size, size, rank) for rank in range(size)]
    counted = [each for own in dealt for passes in own for each in passes if each.weight]
    assert sorted(each.number for each in counted) == list(range(positions * start_size))
    assert [each.weight / size for each in counted] == pytest.approx(
        [1 / start_size] * len(counted)
    )
    (lengths,) = {tuple(map(len, own)) for own in dealt}
    assert lengths[-1]
    assert sum(lengths) * size < len(counted) + size


@given(counts, counts)
def test_nothing_changes_at_the_starting_size(positions, size):
    for rank in range(size):
        expected = [[Pass(position * size + rank, 1.0)] for position in range(positions)]
        assert deal(positions, size, size, rank) == expected
