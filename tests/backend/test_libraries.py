"""What is built on torch.distributed runs on Shoal as on Gloo."""

import copy
import gc
import shutil
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import shoal.torch as hvd
from backend.groups import backends
from support.ranks import on_ranks


def build():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(5, 301), nn.LayerNorm(301), nn.Tanh(), nn.Linear(301, 2)
    ).double()


def train(model):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step in range(3):
        optimizer.zero_grad()
        batch = torch.randn(4, 5, generator=torch.manual_seed(10 * step + dist.get_rank()))
        model(batch.double()).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    return model


def shard(model, group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cpu")
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(model):
    return {name: each.full_tensor() for name, each in model.state_dict().items()}


@on_ranks(3, "2+1")
def test_distributed_data_parallel():
    for options in (
        {},
        {"find_unused_parameters": True},
        {"gradient_as_bucket_view": True, "static_graph": True},
    ):
        models = (
            nn.parallel.DistributedDataParallel(build(), process_group=g, **options)
            for g in backends()
        )
        assert_close(*(train(each).state_dict() for each in models))


@on_ranks(3)
def test_ranks_with_uneven_inputs_join():
    for is_divisor_fixed in (True, False):
        gradients = []
        for group in backends():
            model = nn.parallel.DistributedDataParallel(build(), process_group=group)
            with model.join(divide_by_initial_world_size=is_divisor_fixed):
                for _ in range(1 + dist.get_rank()):
                    model(torch.full([5], 1.0 + dist.get_rank()).double()).sum().backward()
            gradients.append([each.grad for each in model.parameters()])
        assert_close(*gradients)


@on_ranks(3)
def test_work_that_torch_is_done_with_is_freed():
    from shoal.torch._backend.work import Work

    def count_after_training():
        train(nn.parallel.DistributedDataParallel(build(), process_group=backends()[0]))
        gc.collect()
        dist.barrier()
        return sum(type(each) is Work for each in gc.get_objects())

    assert count_after_training() >= count_after_training()


@on_ranks(3)
def test_a_communication_hook_may_wait_inside_a_futures_callback():
    def reduce_twice(group, bucket):
        def reduce(_=None):
            return dist.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()

        return reduce().then(lambda _: reduce().wait()[0])

    results = []
    for group in backends():
        model = nn.parallel.DistributedDataParallel(build(), process_group=group, bucket_cap_mb=99)
        model.register_comm_hook(group, reduce_twice)
        results.append(train(model).state_dict())
    assert_close(*results)


@on_ranks(3, "2+2")
def test_fully_shard_and_checkpoints():
    import torch.distributed.checkpoint as checkpoint

    ours, theirs = (train(shard(build(), group)) for group in backends())
    assert_close(whole(ours), whole(theirs))
    folder = hvd.broadcast_object(None if hvd.rank() else tempfile.mkdtemp())
    checkpoint.save(ours.state_dict(), checkpoint_id=folder)
    for group in backends():
        loaded = shard(build(), group)
        checkpoint.load(loaded.state_dict(), checkpoint_id=folder, process_group=group)
        assert_close(whole(loaded), whole(ours), rtol=0, atol=0)
    if hvd.rank() == 0:
        shutil.rmtree(folder)


@on_ranks(3)
def test_a_checkpoint_is_saved_while_training_goes_on():
    import torch.distributed.checkpoint as checkpoint

    model, loaded = (shard(build(), backends()[0]) for _ in range(2))
    folder, saved = (
        hvd.broadcast_object(None if hvd.rank() else tempfile.mkdtemp()),
        whole(train(model)),
    )
    # torch 2.6 makes no copy of tensors that are on the CPU already.
    staged = {name: each.clone() for name, each in model.state_dict().items()}
    saving = checkpoint.async_save(staged, checkpoint_id=folder, process_group=dist.new_group())
    train(model)
    saving.result()
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
    assert_close(whole(loaded), saved, rtol=0, atol=0)
    if hvd.rank() == 0:
        shutil.rmtree(folder)


@on_ranks("2+2")
def test_a_mesh_of_two_dimensions():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    gloo = backends()[1]
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_close(whole(train(fully_shard(build(), mesh=mesh))), whole(train(shard(build(), gloo))))
    tensor = torch.arange(35.0).view(5, 7)
    spread = distribute_tensor(tensor, mesh, [Shard(0), Shard(1)])
    assert_close(spread.redistribute(mesh, [Shard(1), Shard(0)]).full_tensor(), tensor)


@on_ranks("1+1")
def test_a_pipeline_across_nodes():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    backends()
    rank, alone, inputs = dist.get_rank(), build(), torch.randn(8, 5).double()
    stage = copy.deepcopy(reference := alone[2:] if rank else alone[:2])
    scale = 4 if torch.__version__ < "2.7" else 1  # Its schedules sum over the micro-batches.
    (scale * nn.functional.mse_loss(alone(inputs), inputs[:, :2])).backward()
    schedule = Schedule1F1B(
        PipelineStage(stage, rank, 2, torch.device("cpu")), 4, nn.functional.mse_loss
    )
    schedule.step(*([] if rank else [inputs]), target=inputs[:, :2])
    assert_close(*([each.grad for each in part.parameters()] for part in (stage, reference)))


def test_importing_torch_registers_the_backend_and_loads_nothing_else(jobs):
    source = """
import sys, torch, torch.distributed as dist
print(sorted(name for name in sys.modules if name.startswith("shoal")), dist.Backend.SHOAL)
dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
dist.barrier()
"""
    job = jobs.start(sys.executable, "-c", source).succeed()
    assert job.stdout == "['shoal', 'shoal._moved', 'shoal._torch_backend'] shoal\n"


LIGHTNING = """
import lightning, torch
from lightning.pytorch.strategies import DDPStrategy

class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        loss = (self.layer(batch) - 3 * batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.4)

strategy = DDPStrategy(process_group_backend="shoal")
quiet = dict(logger=False, enable_progress_bar=False, enable_checkpointing=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=9, **quiet)
loader = torch.utils.data.DataLoader(torch.linspace(-1, 1, 32)[:, None], 4)
trainer.fit(model := Line(), loader)
weights = model.all_gather(model.layer.weight).flatten().tolist()
if trainer.is_global_zero:
    print("result", torch.distributed.get_backend(), len(set(weights)), round(weights[0], 2))
"""


@pytest.mark.slow
def test_lightning_starts_its_own_ranks_on_the_backend(jobs):
    job = jobs.start(sys.executable, jobs.script(LIGHTNING)).succeed(120)
    assert "result shoal 1 3.0\n" in job.stdout
    job.wait_until_gone()


def test_compat_runs_scripts_that_import_horovod_and_bluefog(jobs):
    source = """
    import horovod, horovod.torch as hvd, bluefog.torch as bf, shoal.torch
    from bluefog.common import topology_util
    from horovod.common.exceptions import HorovodInternalError
    from horovod.torch.elastic.state import TorchState
    assert hvd is bf is shoal.torch is horovod.torch and TorchState is hvd.elastic.TorchState
    assert hvd.__spec__.name == "shoal.torch" and callable(horovod.run)
    hvd.init()
    print(hvd.allgather_object(rank), horovod.__version__, os.environ["PYTHONPATH"][-4:])
    import horovod.tensorflow
    horovod.tensorflow.init()
    """
    job = jobs.launch(2, source, "--compat", "--preload=torch", env={"PYTHONPATH": "own"})
    assert job.wait() == 1
    assert "[0, 1] 0.28.1 :own" in job.stdout
    assert "offers TensorFlow only through horovod.tensorflow.keras" in job.report
