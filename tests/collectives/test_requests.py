"""Names, handles, mismatches and bad arguments."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shoal.torch as hvd
from support.jobs import wait_until
from support.ranks import on_ranks

LARGE = 300_000


@on_ranks(3, "2+1", "1+2")
def test_mismatches_raise_on_every_rank_and_leave_the_job_usable():
    odd = hvd.rank() == 2
    ones = torch.ones(2)
    cases = {
        r"shape is \(2,\) on rank 0 but \(300000,\) on rank 2": lambda: hvd.allreduce(
            torch.ones(LARGE if odd else 2)
        ),
        r'"w": shape is \(2, 3\) on rank 0 but \(3, 2\)': lambda: hvd.allreduce(
            torch.ones((3, 2) if odd else (2, 3)), name="w"
        ),
        r"shape is \(1, .*2 more": lambda: hvd.allreduce(torch.ones([1] * 9 + [1 + odd])),
        r"shape is \(\*, 2\) on rank 0 but \(\*, 3\)": lambda: hvd.allgather(
            torch.ones(1, 2 + odd)
        ),
        "dtype is float32 on rank 0 but int32": lambda: hvd.allgather(ones.int() if odd else ones),
        "dtype is float32 on rank 0 but complex32": lambda: hvd.broadcast(
            ones.chalf() if odd else ones, 0
        ),
        "op is Sum on rank 0 but Max": lambda: hvd.allreduce(ones, op=hvd.Max if odd else hvd.Sum),
        "root_rank is 0 on rank 0 but 1": lambda: hvd.broadcast(ones, int(odd)),
        "prescale_factor is 1 on rank 0 but 2": lambda: hvd.allreduce(
            ones, prescale_factor=1 + odd
        ),
        "postscale_factor is 1 on": lambda: hvd.allreduce(ones, postscale_factor=1 + odd),
        "operation is allreduce on rank 0 but allgather": lambda: (
            hvd.allgather(ones) if odd else hvd.allreduce(ones)
        ),
    }
    # A disagreement within a node is found there, and names that node's first rank.
    first = 1 if hvd.allgather_object(hvd.machine_rank()) == [0, 1, 1] else 0
    for message, collective in cases.items():
        message = message.replace("rank 0", f"rank {first}")
        with pytest.raises(hvd.MismatchError, match=message) as raised:
            collective()
        assert isinstance(raised.value, hvd.HorovodInternalError)
        assert isinstance(raised.value, ValueError)
        assert hvd.allreduce(torch.ones(LARGE), op=hvd.Sum).unique().tolist() == [3]


@on_ranks(2, "1+1", "2 gloo-workers")
def test_a_bad_argument_on_one_rank_does_not_put_it_out_of_step():
    ones = torch.ones(2)
    mistakes = [
        (
            lambda: hvd.broadcast(ones, 2),
            ValueError,
            "root_rank is 2, but the job has ranks 0 to 1",
        ),
        (lambda: hvd.broadcast_(ones, -1), ValueError, "root_rank is -1"),
        (lambda: hvd.broadcast_object(1, 5), ValueError, "root_rank is 5"),
        (lambda: hvd.allreduce(ones, op=9), ValueError, "op must be Average, Sum"),
        (lambda: hvd.allreduce(ones, average=True, op=hvd.Sum), ValueError, "not both"),
        (lambda: hvd.allreduce(ones, "loss"), TypeError, "pass name= by keyword"),
        (lambda: hvd.allreduce(ones, name=7), TypeError, "name must be a string"),
        (lambda: hvd.allreduce(ones, prescale_factor=float("nan")), ValueError, "must be finite"),
    ]
    for mistake, error, message in mistakes if hvd.rank() == 0 else []:
        with pytest.raises(error, match=message):
            mistake()
    assert hvd.allreduce(ones, op=hvd.Sum).tolist() == [2, 2]


@on_ranks(2, "1+1", "2 gloo-workers")
def test_a_pending_request_blocks_no_other_and_holds_its_name():
    name = 'a "long"\n\u00e9 name ' * 100
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(torch.ones(LARGE), name=name)
        with pytest.raises(ValueError, match="still in flight"):
            hvd.allreduce_async(torch.ones(LARGE), name=name)
    assert hvd.broadcast(torch.tensor(hvd.rank()), 1, name=name) == 1
    assert hvd.allreduce(torch.ones(1), name=name + "x") == 1
    if hvd.rank() == 0:
        assert not hvd.poll(handle)
    hvd.barrier()
    if hvd.rank() == 1:
        handle = hvd.allreduce_async(torch.full((LARGE,), 3.0), name=name)
    wait_until(lambda: hvd.poll(handle), "the allreduce")
    assert hvd.synchronize(handle).unique().tolist() == [2]
    assert hvd.allreduce(torch.ones(1), name=name) == 1


@on_ranks(1, 2, "1+1", "2 gloo-workers")
def test_handles_are_used_up():
    tensor = torch.ones(2)
    handle = hvd.allreduce_nonblocking_(tensor, op=hvd.Sum)
    assert isinstance(handle, int)
    wait_until(lambda: hvd.poll(handle), "the allreduce")
    assert hvd.wait(handle) is tensor
    assert hvd.synchronize(handle) is None
    for function in (hvd.poll, hvd.wait):
        with pytest.raises(ValueError, match="unknown, or has been synchronized"):
            function(handle)


@on_ranks(2)
def test_average_is_a_deprecated_way_to_choose_the_op():
    for collective in (hvd.allreduce, hvd.allreduce_):
        with pytest.warns(DeprecationWarning, match="op=") as caught:
            assert [collective(torch.ones(1), average).item() for average in (True, False)] == [
                1,
                2,
            ]
        assert caught[0].filename == __file__


@on_ranks(2, "1+1")
def test_a_transfer_goes_on_while_python_is_busy_elsewhere():
    tensor = torch.ones(LARGE)
    handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
    wait_until(lambda: bool((tensor == 2).all()), "the progress thread")
    hvd.synchronize(handle)


@on_ranks(2, "1+1")
def test_the_limit_on_requests_in_flight():
    def submit_all():
        return [hvd.allreduce_async(torch.tensor(i), op=hvd.Sum) for i in range(16384 - 1)]

    if hvd.rank() == 0:
        handles = submit_all()
    hvd.barrier()
    if hvd.rank() == 1:
        handles = submit_all()
    assert [hvd.synchronize(handle).item() for handle in handles] == list(range(0, 32766, 2))


@on_ranks(3, "2+1", "2+1 gloo-workers")
def test_threads_can_run_collectives_side_by_side():
    together = threading.Barrier(4)

    def work(index):
        together.wait(60)
        sizes = [10 ** (step % 6) for step in range(60)]
        sums = [hvd.allreduce(torch.full((n,), index), name=f"t{index}", op=hvd.Sum) for n in sizes]
        return torch.cat(sums).unique().tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [[0], [3], [6], [9]]


@on_ranks(1, 3, "2+1", "2+1 gloo-workers")
def test_objects():
    last = hvd.size() - 1
    sent = {"function": lambda x: x + last, "blob": b"x" * 10**6} if hvd.rank() == last else None
    received = hvd.broadcast_object(sent, root_rank=last)
    assert (received["function"](1), len(received["blob"])) == (hvd.size(), 10**6)
    kinds = [None, {"a": 1}, "text"]
    assert hvd.allgather_object(kinds[hvd.rank()]) == kinds[: hvd.size()]


@on_ranks(3)
def test_an_object_that_cannot_be_pickled_fails_on_every_rank():
    ours = threading.Lock() if hvd.rank() == 1 else 0
    error = TypeError if hvd.rank() == 1 else hvd.HorovodInternalError
    with pytest.raises(error, match="cannot pickle"):
        hvd.broadcast_object(ours, 1)
    with pytest.raises(error, match="cannot pickle"):
        hvd.allgather_object(ours)
    with pytest.raises(
        hvd.MismatchError, match="object from rank 0 on rank 0 but object from rank 1"
    ):
        hvd.broadcast_object(0, hvd.rank())


@on_ranks(2, "1+1", "2 gloo-workers")
def test_gradients_flow_through_the_blocking_forms():
    weight = hvd.rank() + 1.0
    tensor = torch.ones(hvd.rank() + 1, requires_grad=True)
    (hvd.allgather(tensor) * torch.tensor([1.0, 2, 3]) * weight).sum().backward()
    assert tensor.grad.tolist() == [[1.5], [3, 4.5]][hvd.rank()]

    def gradient(collective):
        tensor = torch.ones((), requires_grad=True)
        return torch.autograd.grad(collective(tensor) * weight, tensor)[0].item()

    assert gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2)) == 6
    assert gradient(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16)) == 1.5
    assert gradient(lambda x: hvd.broadcast(x, 1)) == [0, 1.5][hvd.rank()]


@on_ranks(3)
def test_one_direction_of_a_topology_gives_the_other():
    destinations, sources = [[1, 2], [2], []], [[], [0], [0, 1]]
    weights = [[1, 1 / 2, 1 / 3], [0, 1 / 2, 1 / 3], [0, 0, 1 / 3]]
    for infer, given, expected in [
        (hvd.InferSourceFromDestinationRanks, destinations, sources),
        (hvd.InferDestinationFromSourceRanks, sources, destinations),
    ]:
        found, matrix = infer(given[hvd.rank()], construct_adjacency_matrix=True)
        assert (found, matrix.tolist()) == (expected[hvd.rank()], weights)
    for bad in ([1], [0, 0], [3], [0.0]):
        with pytest.raises(AssertionError, match="rank 1 named"):
            hvd.InferSourceFromDestinationRanks(bad if hvd.rank() == 1 else [])


def test_work_behind_the_script_fails_as_a_fault_once_its_queue_is_left(jobs):
    """In an elastic job it is dropped only when the next generation has formed."""
    source = """
        from shoal._collectives import background, session
        sh.init()
        handle = sh.allreduce_async(np.ones(1))
        session.queue.leave()
        try:
            background.Task(background.result_of(handle)).wait()
        except sh.PeerLost as error:
            print(error)
    """
    assert "has left the generation" in jobs.launch(1, source).succeed().stdout
