"""An idle engine sends the start of an allreduce while that is being ordered."""

import pytest

from support.jobs import FAR_LINKS
from support.ranks import logical_nodes


def run(jobs, slots, source):
    flags = ["-H", logical_nodes(slots), "--preload=torch"]
    assert jobs.launch(sum(slots), source, *flags, env=FAR_LINKS).succeed(150).stderr == ""


def test_data_leaves_before_the_peer_has_the_request(jobs):
    source = r"""
        import re

        def received(pid):
            shown = subprocess.run(["ss", "-tnipOH"], capture_output=True, text=True).stdout
            own = (line for line in shown.splitlines() if f"pid={pid}," in line)
            return sum(int(n) for line in own for n in re.findall(r"bytes_received:(\d+)", line))

        sh.init()
        for count, engine in (100_000, os.getppid()), (200_000, os.getpid()):
            sh.allreduce(np.ones(count))
            before = received(engine)
            sh.barrier()
            while rank == 1 and received(engine) < before + 800_000:
                time.sleep(0.01)
            assert (sh.allreduce(np.full(count, rank + 1.0), op=sh.Sum) == 3).all()
    """
    run(jobs, [1, 1], source)


@pytest.mark.parametrize(
    "slots", [[1, 1], pytest.param([1, 1, 1], marks=pytest.mark.slow), [2, 1]], ids=str
)
def test_it_meets_its_own_request_in_any_order_and_never_a_refused_ones(jobs, slots):
    source = """
        import pytest, random
        sh.init()
        turns, own, size = random.Random(0), random.Random(rank), sh.size()
        for turn in range(100):
            counts = {name: turns.choice([2500, 35_001, 2**17, 650_003]) for name in "abc"}
            for count in (5000, 2**17) if turn == 80 else ():
                with pytest.raises(sh.MismatchError):
                    sh.allreduce(np.full(count + rank, 7.0), name="a")
            names = "abc"[: 1 + turn % 3]
            values = {name: np.arange(counts[name]) % 251.0 + turn * ord(name) for name in names}
            handles = {}
            for name in own.sample(list(values), len(values)):
                handles[name] = sh.allreduce_async(values[name] + rank, name=name, op=sh.Sum)
                time.sleep(own.choice([0, 0.002]))
            for name, handle in handles.items():
                assert np.array_equal(sh.wait(handle), size * values[name] + sum(range(size)))
    """
    run(jobs, slots, source)


def test_a_request_for_another_engine_has_no_data_here_to_open(jobs):
    """As a GPU's allreduce after one of a large host tensor."""
    source = """
        from shoal._collectives import session
        from shoal.runtime._core import Kind
        sh.init()
        for ticket in range(3):
            assert (sh.allreduce(np.ones(2**18), op=sh.Sum) == 2).all()
            how = (sh.Sum, 1.0, 1.0, 0, ticket, None, "float32 (cuda engine)", None, True)
            session.queue.delegate(Kind.ALLREDUCE, [2**20], 2**22, *how)
            assert session.queue.next_delegated() == ([ticket], True)
    """
    run(jobs, [1, 1], source)
