"""trainer.py, with events that only the simulated GPU can bring about."""

import itertools
import threading
import time
from pathlib import Path

import torch

import shoal.torch as hvd
from devices import trainer, workers
from devices.simulated import nccl, streams
from devices.trainer import kill
from shoal._elastic.packing import Packed
from shoal.runtime.devices import gpus
from shoal.runtime.engines import worker
from shoal.runtime.engines.ledger import Ledger
from support.jobs import wait_until

_commits = itertools.count()


def network_error():
    nccl.break_connections()


def kill_in_connecting():
    """The others are by then inside the making of the next communicator."""
    nccl.knobs.before_connecting = lambda: time.sleep(0.5) or kill()
    nccl.break_connections()


def device_error():
    streams.fail(gpus.own())


def engine_out_of_memory():
    def starved(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    worker.run_fused = starved


def trust_queued_results():
    """Puts the fault back: a result counts as right as soon as its call has been queued."""
    Ledger.wait = lambda ledger, number=0: max(number, ledger.used)
    copy_into = Packed.copy_into

    def note_and_copy(packed, *arguments):
        if packed.tensors:  # A rank's own values are copied earlier, before the ranks last meet.
            Path(f"copying-{next(_commits)}-{hvd.rank()}").touch()
        return copy_into(packed, *arguments)

    Packed.copy_into = note_and_copy


def kill_in_commit():
    """Like `kill_in_reduction`, but only once all ranks have begun to copy that step's weights."""

    coming = f"copying-{len(list(Path().glob(f'copying-*-{hvd.rank()}')))}-*"

    def kill_then():
        wait_until(lambda: len(list(Path().glob(coming))) == hvd.size(), "the commit")
        kill()

    workers.stall(gpus.own(), 600)
    threading.Thread(target=kill_then).start()


if __name__ == "__main__":
    gpu, options = workers.start()
    if options.get("trusts_queued_results"):
        trust_queued_results()
    trainer.run(gpu, options, globals())
