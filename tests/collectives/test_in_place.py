"""Large allreduces and broadcasts between nodes of one rank, in the workers' own engines."""

import contextlib
import itertools
import select
import socket

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shoal.torch as hvd
from shoal._collectives import session
from shoal.runtime.engines import tuning
from shoal.runtime.engines.gloo_sockets import GlooSockets
from support.jobs import FAR_LINKS
from support.ranks import logical_nodes, on_ranks
from support.tensors import COMBINE, assert_same_bits, reference_allreduce

MIB = 1 << 20
HEAD = """
    import torch, psutil
    import shoal.torch as hvd
    from shoal._collectives import session
"""


def loans():
    return session.queue.segment.loan_counts()[1][hvd.local_rank()]


def inputs_of(count, dtype, seed=0):
    generators = (torch.Generator().manual_seed(10 * seed + rank) for rank in range(hvd.size()))
    return [(4 * torch.rand(count, generator=each)).to(dtype) for each in generators]


def launch(jobs, slots, source, *flags):
    where = ["-H", logical_nodes(slots), "--preload=torch"]
    return jobs.launch(sum(slots), HEAD + source, *where, *flags, env=FAR_LINKS)


@on_ranks("1+1", "1+1+1")
def test_every_op_and_dtype_is_exact_whatever_the_length_and_order():
    before, started = loans(), {}
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.int16, torch.uint8]
    cases = list(enumerate(itertools.product(dtypes, COMBINE)))
    for index, (dtype, op) in cases[:: (-1) ** hvd.rank()]:
        size = [MIB, MIB + 8, 3 * MIB + 72, 6 * MIB][index % 4]
        inputs = inputs_of(size // dtype.itemsize, dtype, index)
        own = inputs[hvd.rank()].clone()
        start = hvd.allreduce_async_ if index % 3 else hvd.allreduce_async
        started[index] = start(own, None, str(index), op, 2), own, inputs
    for index, (dtype, op) in cases:
        handle, own, inputs = started[index]
        assert_same_bits(hvd.synchronize(handle), reference_allreduce(inputs, op, 2), (dtype, op))
        assert index % 3 or torch.equal(own, inputs[hvd.rank()])
    assert loans() - before == len(cases)
    large = torch.full((MIB,), 60000, dtype=torch.float16)
    assert torch.equal(hvd.allreduce(large), large)


@on_ranks("1+1", "1+1+1")
def test_broadcasts_from_any_root_come_between_allreduces():
    before, started = loans(), []
    cases = list(itertools.product(range(hvd.size()), [4 * MIB + 2, 17 * MIB], [False, True]))
    for index, (root, length, in_place) in enumerate(cases):
        own = torch.arange(length // 2).to(torch.int16) + hvd.rank()
        start = hvd.broadcast_async_ if in_place else hvd.broadcast_async
        started.append((own, start(own, root), hvd.allreduce_async(torch.full((MIB,), index))))
    for index, (root, length, in_place) in enumerate(cases):
        own, handle, mean = started[index]
        values = torch.arange(length // 2).to(torch.int16)
        assert torch.equal(hvd.synchronize(handle), values + root)
        assert torch.equal(own, values + (root if in_place else hvd.rank()))
        assert (hvd.synchronize(mean) == index).all()
    assert loans() - before == 2 * len(cases)


@on_ranks("1+1", "1+1+1")
def test_a_mismatch_and_a_join_leave_it_in_step():
    with pytest.raises(hvd.MismatchError, match="shape"):
        hvd.allreduce(torch.ones(MIB if hvd.rank() else 1))
    before = loans()
    for step in range(hvd.rank()):
        total = hvd.allreduce(torch.ones(MIB), name="left", op=hvd.Sum)
        assert total.unique().tolist() == [hvd.size() - 1 - step]
    hvd.join()
    assert loans() - before == hvd.size() - 1


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_results_stay_right_while_connections_are_added_and_windows_differ(jobs, ranks):
    source = """
    from shoal.runtime.engines import tuning
    tuning._TRIAL_BYTES, tuning._WORTHWHILE, tuning._LEAST_CHUNKS = 5 << 20, 0.001, 1 + 2 * rank
    hvd.init()
    threads, size = psutil.Process().num_threads(), hvd.size()
    for turn in range(6):
        values = torch.arange(2**20 + 3 * turn, dtype=torch.float64) + turn
        total = hvd.allreduce(values + rank, op=hvd.Sum)
        assert torch.equal(total, size * values + sum(range(size)))
    assert psutil.Process().num_threads() - threads >= 8  # Each of Gloo's four groups has two.
    """
    launch(jobs, [1] * ranks, source).succeed()


def test_a_rank_without_torch_sends_all_through_the_daemons(jobs):
    source = """
        if rank:
            import torch
        from shoal._collectives import session
        sh.init()
        assert (sh.allreduce(np.ones(10**6), op=sh.Sum) == 2).all()
        assert all((sh.broadcast(np.full(10**6, rank), root) == root).all() for root in (0, 1))
        print(session.queue.segment.loan_counts()[1][0], "torch" in sys.modules)
    """
    job = jobs.launch(2, source, "-H", logical_nodes([1, 1])).succeed()
    assert [job.lines(0), job.lines(1)] == [["0 False"], ["0 True"]]


def test_ranks_may_leave_right_after_it_and_nothing_leaks(jobs):
    source = """
    usage = []
    for round in range(15):
        hvd.init()
        assert (hvd.allreduce(torch.ones(2 * 10**6), op=hvd.Sum) == 3).all()
        last = [hvd.allreduce, hvd.alltoall, lambda ones: hvd.broadcast(ones, round % 2)][round % 3]
        assert (last(torch.ones(3 * 10**6)) == 1).all()
        hvd.shutdown()
        usage.append((psutil.Process().num_fds(), psutil.Process().num_threads()))
    assert (np.min(usage[-4:], axis=0) <= np.max(usage[1:5], axis=0)).all(), usage
    hvd.init()
    assert (hvd.allreduce(torch.ones(2 * 10**6), op=hvd.Sum) == 3).all()
    os._exit(0)
    """
    assert launch(jobs, [1, 1, 1], source).succeed(120).stderr == ""


# Each rank overwrites its tensor as soon as it has the error, as a restore would.
THROUGH_FAULTS = """
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    hvd.init()
    state = hvd.elastic.ObjectState(faults=0)
    random, tensor = np.random.default_rng(rank), torch.empty(4 << 20)

    def disturb():
        time.sleep(random.uniform(0.02, 0.06))
        {disturbance}

    @hvd.elastic.run
    def train(state):
        size = hvd.size()
        hvd.allreduce(tensor.fill_(0))
        state.faults += 1
        state.commit()
        if state.faults > 10:
            return print("finished")
        if hvd.rank() == state.faults % size:
            threading.Thread(target=disturb).start()
        try:
            while True:
                hvd.allreduce_(tensor.fill_(1), op=hvd.Sum)
                assert (tensor == size).all()
                parts = tensor[: len(tensor) // size * size]
                assert (hvd.alltoall(parts) == size).all()
                assert (hvd.reducescatter(parts) == size).all()
                assert (hvd.broadcast_(tensor.fill_(hvd.rank()), 1) == 1).all()
        except hvd.PeerLost:
            tensor.fill_(-100)
            time.sleep(0.02)
            assert (tensor == -100).all()
            raise

    train(state)
"""


@pytest.mark.parametrize(
    ("slots", "disturbance"),
    [
        pytest.param(
            [1, 1, 1],
            "session.queue.segment.abort(_core.AbortCause.MEMBER_LOST)",
            marks=pytest.mark.slow,
            id="abort",
        ),
        pytest.param([1, 1], "os._exit(1)", id="death"),
        pytest.param([2, 1], "os._exit(1)", marks=pytest.mark.slow, id="death on a shared node"),
    ],
)
def test_an_abort_at_any_instant_gives_no_wrong_sum_and_no_late_write(jobs, slots, disturbance):
    source = "    import threading\n    from shoal.runtime import _core\n" + THROUGH_FAULTS
    flags = ["--min-np", str(sum(slots)), "--max-restarts=100"]
    job = launch(jobs, slots, source.format(disturbance=disturbance), *flags).succeed(150)
    assert job.stdout.count("finished") == sum(slots)
    assert "AssertionError" not in job.stderr


@given(st.integers(1, 20), st.lists(st.floats(0.01, 100), min_size=4, max_size=4))
def test_connections_double_for_as_long_as_that_pays(peers, paces):
    connections, tried = tuning.Connections(peers), {}
    for pace in paces:
        connections.note(tuning._TRIAL_BYTES)
        if connections.is_review_due():
            tried[connections.count] = pace
            connections.review(pace)
    assert not connections.is_review_due()
    count = connections.count
    assert count == 1 or (count * peers <= 8 and tried[count] < tried[count // 2])
    assert 2 * count not in tried or tried[2 * count] > tried[count] / 1.3


@pytest.mark.parametrize(("round_trip", "chunks"), [(1e-5, 2), (0.004, 9), (0.02, 41), (1, 64)])
def test_the_window_grows_to_twice_what_the_link_holds(round_trip, chunks):
    window, chunk_seconds = tuning.Window(round_trip), 0.001
    for _ in range(200):
        sent = next(n for n in itertools.count() if not window.has_room(n, n * MIB, 1))
        window.note(sent * MIB, max(round_trip + chunk_seconds, sent * chunk_seconds))
    assert sent == pytest.approx(chunks, abs=1)


def test_what_has_arrived_can_no_longer_be_read_once_it_is_discarded():
    sockets = GlooSockets()
    with sockets.noting_listener():
        listener = socket.create_server(("127.0.0.1", 0))
    with (
        listener,
        socket.create_connection(listener.getsockname()) as far,
        listener.accept()[0] as near,
    ):
        sockets.adopt()
        far.sendall(b"late")
        assert near.recv(4, socket.MSG_PEEK) == b"late"
        sockets.cut()
        assert near.recv(4, socket.MSG_PEEK) == b"late"
        sockets.sever()
        watcher = select.poll()
        watcher.register(near)
        assert watcher.poll(0)[0][1] & select.POLLIN
        with contextlib.suppress(ConnectionResetError):
            assert near.recv(4) == b""
