"""Trains through a list of events, and then compares its weights with one undisturbed process.

An event is a function's name and a rank, or None for all. It comes between a forward and a backward
pass, once the job has trained at its full size. So each dead rank's replacement has joined by then.
"""

import os
import signal
import threading
import time
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import shoal.torch as hvd
from devices import workers
from shoal.runtime.devices import gpus
from shoal.torch import elastic

# So large that a bookmark does not copy the weights.
WIDTH = 520
CALM_STEPS = 3


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def timed_kill():
    workers.note_kill()
    kill()


def kill_in_reduction():
    """Its host has joined the step's reductions, and its GPU has not."""
    workers.stall(gpus.own(), 600)
    threading.Timer(2, kill).start()


def hang():
    workers.stall(gpus.own(), 600)


def roll_back():
    raise elastic.HostsUpdatedInterrupt


def make_state(gpu, options):
    model = workers.build(gpu, WIDTH)
    if options.get("ddp") or options.get("fsdp2"):
        torch.distributed.init_process_group("shoal")
    optimizer = workers.adam((workers.shard(model) if options.get("fsdp2") else model).parameters())
    if options.get("ddp"):
        model = DistributedDataParallel(model)
    elif options.get("gossip"):
        optimizer = hvd.DistributedAdaptThenCombineOptimizer(optimizer, model)
    elif not options.get("fsdp2"):
        wrap = hvd.ShardedOptimizer if options.get("sharded") else hvd.DistributedOptimizer
        optimizer = wrap(optimizer, model.named_parameters())
    # A commit reads such a tensor before the ranks meet, and so would wait for the GPU by chance.
    more = {} if options.get("commits") else {"total": torch.zeros(20_000, device=gpu)}
    return elastic.TorchState(model, optimizer, step=0, **more)


def take_step(state, gpu, options, event):
    batch = workers.rows(state.step, gpu, hvd.rank(), hvd.size())

    def closure():
        state.optimizer.zero_grad()
        loss = workers.loss_of(state.model, batch)
        event()
        loss.backward()

    if options.get("closure"):
        state.optimizer.step(closure)
    else:
        closure()
        state.optimizer.step()
    if not options.get("commits"):
        state.total += 1
    state.step += 1


def assert_trained(model, gpu):
    """No one process takes the steps of a decentralized job. A newcomer has taken only a few."""
    start = list(workers.build("cpu", WIDTH).parameters())[2].detach()
    moved = hvd.allgather((model[2].weight.detach() - start.to(gpu)).view(1, -1)).cpu()
    assert (moved - moved.mean(0)).norm(dim=1).max() < 0.25 * moved.mean(0).norm()


def run(gpu, options, functions):
    events = options["events"]

    @elastic.run
    def train(state):
        first, count = state.step, hvd.broadcast_object(len(list(Path().glob("event-*"))))

        def event():
            if hvd.size() == options["ranks"] and state.step == first + CALM_STEPS:
                name, rank = events[count]
                if rank in (None, hvd.rank()):
                    Path(f"event-{count}").touch()
                    functions[name]()

        while (count, hvd.size(), state.step) != (
            len(events),
            options["ranks"],
            first + CALM_STEPS,
        ):
            take_step(state, gpu, options, event)
            if state.step == first + 1 and hvd.rank() == 0:
                torch.cuda.synchronize(gpu)
                workers.report_recovery("recovery")
            # A slow step waits for its vote, and a slower one gets a bookmark whatever that costs.
            time.sleep(0.55 if state.step == first + CALM_STEPS else 0.1)
            state.commit() if options.get("commits") else state.step_done()

    hvd.init()
    train(state := make_state(gpu, options))
    if not options.get("commits"):
        assert (state.total.device, state.total.max().item()) == (gpu, state.step)
    if options.get("gossip"):
        assert_trained(state.model, gpu)
    else:
        workers.assert_weights(state.model.parameters(), workers.trained_alone(state.step, WIDTH))
    assert workers.other_gpus_in_use(gpu) == []
    workers.report("verified")


if __name__ == "__main__":
    run(*workers.start(), globals())
