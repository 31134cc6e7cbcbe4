"""The cases of scripts/gpu-check that need no fault. Each compares its result with one process."""

import functools
import itertools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shoal.torch as hvd
from devices import workers
from devices.workers import adam, assert_weights, build, loss_of, rows, stall, trained_alone
from support.tensors import COMBINE, FLOATS, SIGNED, assert_same_bits, reference_allreduce

STEPS = 4
# The last goes to NCCL alone, and in place.
COUNTS = (0, 1, 1001, 300_000)


def whole_numbers(rank, count, dtype):
    """Small enough for every order of summing or multiplying to give the same result."""
    return torch.randint(0, 4, (count,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def everyones(count, dtype):
    return [whole_numbers(rank, count, dtype) for rank in range(hvd.size())]


def expect(found, wanted, gpu, note=""):
    assert found.device == gpu, note
    torch.testing.assert_close(found.cpu(), wanted, msg=lambda text: f"{note}: {text}")


def collectives(gpu):
    for dtype in [*FLOATS, *SIGNED, torch.uint8]:
        requests = []
        for count in COUNTS if dtype == torch.float32 else COUNTS[:-1]:
            inputs = everyones(count, dtype)
            own, uneven = inputs[hvd.rank()].to(gpu), [x[r:] for r, x in enumerate(inputs)]
            for op in COMBINE:
                wanted = reference_allreduce(inputs, op)
                requests.append((hvd.allreduce_async(own, op=op), wanted))
            requests += [
                (hvd.allreduce_async_(own.clone(), op=hvd.Sum), sum(inputs)),
                (hvd.broadcast_async(own, 1), inputs[1]),
                (hvd.broadcast_async_(own.clone(), 0), inputs[0]),
                (hvd.allgather_async(own[hvd.rank() :]), torch.cat(uneven)),
            ]
        for number, (handle, wanted) in enumerate(requests):
            expect(hvd.synchronize(handle), wanted, gpu, (dtype, number))
    inputs, rank = everyones(6 * hvd.size(), torch.float32), hvd.rank()
    own, mine = inputs[rank].to(gpu), slice(6 * rank, 6 * rank + 6)
    expect(hvd.alltoall(own), torch.cat([each[mine] for each in inputs]), gpu)
    expect(hvd.reducescatter(own, op=hvd.Sum), sum(inputs)[mine], gpu)
    expect(hvd.allreduce_(own.view(6, -1).T, op=hvd.Sum), sum(inputs).view(6, -1).T, gpu)
    for dtype in (torch.bool, torch.complex64, torch.float8_e4m3fn):  # Through host memory.
        inputs = everyones(5, dtype)
        assert_same_bits(hvd.allgather(inputs[rank].to(gpu)).cpu(), torch.cat(inputs), dtype)
    if rank:  # Rank 0 adds zeros.
        expect(
            hvd.allreduce(torch.ones(3, device=gpu), op=hvd.Sum),
            torch.full([3], hvd.size() - 1.0),
            gpu,
        )
    hvd.join()


def is_late_input_summed(gpu, allreduce):
    """The input comes late, and the result is used at once."""
    tensor = torch.zeros(COUNTS[-1], device=gpu)
    stall(gpu, 0.1)
    tensor.add_(1)
    return (allreduce(tensor, op=hvd.Sum) * 2).cpu().unique().tolist() == [2 * hvd.size()]


def _by_backend(tensor, op):
    dist.all_reduce(tensor, async_op=True).wait()
    return tensor


def streams(gpu):
    ways = hvd.allreduce, hvd.allreduce_, _by_backend
    for stream, allreduce in itertools.product([None, torch.cuda.Stream(gpu)], ways):
        with torch.cuda.stream(stream):
            assert is_late_input_summed(gpu, allreduce), (stream, allreduce)


def train(model, optimizer, gpu):
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, rows(step, gpu, hvd.rank(), hvd.size())).backward()
        optimizer.step()


def optimizers(gpu):
    for wrap, tolerance in [
        (hvd.DistributedOptimizer, 1e-8),
        (hvd.ShardedOptimizer, 1e-8),
        (functools.partial(hvd.DistributedOptimizer, compression=hvd.Compression.fp16), 1e-3),
    ]:
        model, sgd = build(gpu), functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
        train(model, wrap(sgd(model.parameters()), model.named_parameters()), gpu)
        assert_weights(model.parameters(), trained_alone(STEPS, make_optimizer=sgd), tolerance)
    # With plain SGD, averaging the weights after each step is averaging the gradients.
    model, sgd = build(gpu), functools.partial(torch.optim.SGD, lr=0.01)
    everyone = hvd.CommunicationType.allreduce
    train(
        model,
        hvd.DistributedAdaptThenCombineOptimizer(sgd(model.parameters()), model, everyone),
        gpu,
    )
    assert_weights(model.parameters(), trained_alone(STEPS, make_optimizer=sgd))


def diloco(gpu):
    """With plain SGD and a round at every step, it is an allreduce too."""
    plain = {"delay": 0, "outer_lr": 1, "outer_momentum": 0, "compression": hvd.Compression.int8}
    for replica in (hvd.rank(), 0):
        model, sgd = build(gpu), functools.partial(torch.optim.SGD, lr=0.01)
        optimizer = hvd.DiLoCoOptimizer(sgd(model.parameters()), model, 1, replica=replica, **plain)
        train(model, optimizer, gpu)
        with optimizer.shared_weights():
            assert_weights(model.parameters(), trained_alone(STEPS, make_optimizer=sgd), 3e-4)
        optimizer.merge_replicas()
        assert_weights(model.parameters(), trained_alone(STEPS, make_optimizer=sgd), 1e-4)


def mixed_precision(gpu):
    """One rank's overflow makes all skip that step."""
    model, sgd = build(gpu, dtype=torch.float32), functools.partial(torch.optim.SGD, lr=0.01)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    scaler = torch.amp.GradScaler("cuda", init_scale=64)
    for step in range(STEPS + 1):
        optimizer.zero_grad()
        with torch.autocast("cpu" if workers.IS_SIMULATED else "cuda", torch.float16):
            loss = loss_of(model, rows(step, gpu, hvd.rank(), hvd.size(), torch.float32))
        scaler.scale(loss * (1e38 if (step, hvd.rank()) == (STEPS, 1) else 1)).backward()
        optimizer.synchronize()
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 32
    assert_weights(model.parameters(), trained_alone(STEPS, make_optimizer=sgd), 1e-3)


def batch_norm(gpu):
    own = rows(0, gpu, hvd.rank(), hvd.size()).requires_grad_()
    whole = rows(0, "cpu").requires_grad_()
    layer, alone = hvd.SyncBatchNorm(8).to(gpu, own.dtype), torch.nn.BatchNorm1d(8).double()
    layer(own).pow(3).sum().backward()
    alone(whole).pow(3).sum().backward()
    expect(own.grad, whole.grad.chunk(hvd.size())[hvd.rank()], gpu)
    expect(layer.running_var, alone.running_var, gpu)


def windows(gpu):
    values = [float(rank) for rank in [hvd.rank(), *hvd.in_neighbor_ranks()]]
    tensor, mean = (
        torch.full([5], values[0], device=gpu),
        torch.full([5], sum(values) / len(values)),
    )
    expect(hvd.neighbor_allreduce(tensor), mean, gpu)
    hvd.win_create(tensor, "window", zero_init=True)
    hvd.win_put(tensor, "window")
    hvd.barrier()
    expect(hvd.win_update("window"), mean, gpu)
    hvd.barrier()
    hvd.win_free("window")


def split_model(gpu):
    """Rank 0 has the first layers on the host, and rank 1 the others on its GPU."""
    if (rank := hvd.rank()) > 1:
        return
    device, part = (gpu, slice(2, None)) if rank else ("cpu", slice(2))
    model = build(device)[part]
    optimizer = adam(model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        batch, passed = rows(step, device), torch.empty(12, 32, dtype=torch.float64, device=device)
        if rank:
            dist.recv(passed, 0)
            (model(passed.requires_grad_()) - batch.sum(1, keepdim=True)).square().mean().backward()
            dist.send(passed.grad, 0)
        else:
            dist.send((hidden := model(batch)).detach(), 1)
            dist.recv(passed, 1)
            hidden.backward(passed)
        optimizer.step()
    assert_weights(model.parameters(), trained_alone(STEPS)[part])


def ddp(gpu):
    model = DistributedDataParallel(build(gpu), bucket_cap_mb=0.001)
    train(model, adam(model.parameters()), gpu)
    assert_weights(model.parameters(), trained_alone(STEPS))


def fsdp2(gpu):
    model = workers.shard(build(gpu))
    train(model, adam(model.parameters()), gpu)
    assert_weights(model.parameters(), trained_alone(STEPS))


def own_gpu_only(gpu):
    assert workers.other_gpus_in_use(gpu) == []


def early_exit(gpu):
    """Rank 0 ends its process before the others' GPUs have taken its data. This comes last."""
    tensor = torch.full([COUNTS[-1]], float(hvd.rank() == 0), device=gpu)
    if hvd.rank():
        stall(gpu, 1)
    hvd.broadcast_(tensor, 0)
    if hvd.rank():
        expect(tensor, torch.ones(tensor.shape), gpu)


def serve(cases):
    """Runs those that the options name."""
    gpu, options = workers.start()
    hvd.init()
    dist.init_process_group("shoal")
    for name in options["cases"]:
        hvd.barrier()
        cases[name](gpu)
        workers.report("passed", name=name)


if __name__ == "__main__":
    serve(globals())
