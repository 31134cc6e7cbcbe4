"""Cases for two ranks that only the simulated GPU can show, since they stop its streams.

The script has not set its device, so every thread starts on GPU 0.
"""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shoal.torch as hvd
from devices import cases, workers
from devices.cases import own_gpu_only  # noqa: F401
from devices.simulated import nccl
from devices.simulated.streams import current, hold
from devices.simulated.tensors import Memory
from devices.trainer import WIDTH
from shoal.runtime.devices import streams
from shoal.torch import elastic
from support.jobs import wait_until


def a_missing_wait_is_caught(gpu):
    """Without the engine's wait for its input, and then without the script's for the result."""
    follow = streams.follow
    for is_of_script in (False, True):

        def forgetful(*arguments, is_of_script=is_of_script):
            if (threading.current_thread() is threading.main_thread()) != is_of_script:
                follow(*arguments)

        def has_gone_wrong():
            is_wrong = not cases.is_late_input_summed(gpu, hvd.allreduce)
            torch.cuda.synchronize(gpu)
            return any(hvd.allgather_object(is_wrong))

        assert not has_gone_wrong()
        with mock.patch.object(streams, "follow", forgetful):
            assert any(has_gone_wrong() for _ in range(50))  # A race is not lost every time.


def no_collective_makes_the_host_wait(gpu):
    own = torch.ones(1 + hvd.rank(), device=gpu)
    release = hold(gpu)
    results = hvd.allgather(own), hvd.allreduce(own[:1], op=hvd.Sum), hvd.broadcast(own[:1], 1)
    assert not current(gpu).query()
    release()
    assert [each.tolist() for each in results] == [[1, 1, 1], [2], [1]]


def a_bucket_does_not_hold_up_backward(gpu):
    """Rank 1's GPU is late, which only the stream that asks for the result may feel."""
    bucket = torch.ones(cases.COUNTS[-1], device=gpu)
    release = hold(gpu) if hvd.rank() else lambda: None
    future = dist.all_reduce(bucket, async_op=True).get_future()
    wait_until(future.done, "the future")
    assert hvd.rank() or current(gpu).query()
    hvd.barrier()
    release()
    assert future.wait()[0].unique().tolist() == [2]


def a_second_gpu_is_refused(gpu):
    with mock.patch("devices.simulated.streams.contexts", set()):
        other = torch.ones(1, device="cuda:3")
    with pytest.raises(ValueError, match=f"collectives use {gpu}, not cuda:3"):
        hvd.allreduce(other)


def an_elastic_job_does_not_pin_nccl_to_loopback(gpu):
    assert hvd.allreduce(torch.ones(1, device=gpu)).item() == 1
    assert nccl.interface() is None


def _new_state(gpu):
    model = workers.build(gpu, WIDTH)
    optimizer = hvd.DistributedOptimizer(workers.adam(model.parameters()), model.named_parameters())
    return elastic.TorchState(model, optimizer, step=0, total=torch.zeros(20_000, device=gpu))


def _step(state, gpu):
    state.optimizer.zero_grad()
    workers.loss_of(state.model, workers.rows(state.step, gpu, hvd.rank(), 2)).backward()
    state.optimizer.step()
    state.step += 1
    state.step_done()


def _size_of(model):
    return sum(each.nbytes for each in model.parameters())


def restoring_needs_no_room_and_keeps_the_device(gpu):
    @elastic.run
    def train(state):
        _step(state, gpu)
        state.commit()
        _step(state, gpu)
        state.optimizer.zero_grad()
        torch.cuda.synchronize(gpu)
        torch.cuda.reset_peak_memory_stats()
        before = Memory.allocated
        state.restore()
        assert Memory.peak - before < _size_of(state.model) / 2
        moments = [each["exp_avg"] for each in state.optimizer.state.values()]
        assert {each.device for each in [state.total, *moments]} == {gpu}
        workers.assert_weights(state.model.parameters(), workers.trained_alone(1, WIDTH))

    train(_new_state(gpu))


def a_commit_goes_on_behind_the_next_step(gpu):
    @elastic.run
    def train(state):
        _step(state, gpu)
        with streams.aside(gpu, "commits"):
            release = hold(gpu)
        awaited = Memory.awaited
        state._commit(may_lag=True)
        assert Memory.awaited - awaited < _size_of(state.model) / 4
        threading.Timer(0.5, release).start()  # The update must wait for that.
        _step(state, gpu)
        state.restore()
        workers.assert_weights(state.model.parameters(), workers.trained_alone(1, WIDTH))

    train(_new_state(gpu))


def a_commit_whose_weights_change_meanwhile_is_made_again(gpu):
    @elastic.run
    def train(state):
        _step(state, gpu)
        state._commit(may_lag=True)
        if hvd.rank():
            state.model[2].weight.detach().mul_(2).div_(2)
        _step(state, gpu)
        _step(state, gpu)
        state.restore()
        assert state.step == 2
        workers.assert_weights(state.model.parameters(), workers.trained_alone(2, WIDTH))

    train(_new_state(gpu))


def state_goes_from_gpu_to_gpu(gpu):
    """Rank 1 is as a newcomer is: its optimizer has no state yet."""
    model = workers.build(gpu, WIDTH)
    state = elastic.TorchState(model, workers.adam(model.parameters()))
    if hvd.rank() == 0:
        workers.loss_of(model, workers.rows(0, gpu)).backward()
        state.optimizer.step()
    crossed = Memory.crossed
    state.sync()
    # Each rank then saves the weights and both moments to the host.
    assert Memory.crossed - crossed < 3.5 * _size_of(model)
    assert state.optimizer.state[model[2].weight]["exp_avg"].device == gpu
    workers.assert_weights(model.parameters(), workers.trained_alone(1, WIDTH))


if __name__ == "__main__":
    cases.serve(globals())
