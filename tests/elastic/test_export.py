"""`shoal export` gives what the plain model loads."""

import collections
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from elastic.test_commits import commit_to, flip_a_bit
from shoal.runtime.protocol.commits import Export
from shoal.runtime.storage.checkpoints import InMemoryCheckpoints
from shoal.runtime.storage.snapshots import TENSORS, Snapshots
from shoal.torch.elastic._export import export
from support.jobs import CHECKOUT

HERE = Path(__file__).parent


class Wrapper(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)


def build(seed, wrap=lambda module: module):
    """With tied weights, buffers, an empty tensor, and a submodule that is called "module"."""
    torch.manual_seed(seed)
    model = Wrapper(
        embed=nn.Embedding(7, 5),
        block=wrap(Wrapper(module=nn.BatchNorm1d(5))),
        narrow=nn.Linear(5, 1).bfloat16(),
        head=nn.Linear(5, 7),
    )
    model.head.weight = model.embed.weight
    model.register_buffer("nothing", torch.empty(0, 3))
    return model


def save(location, step, **values):
    commit_to(checkpoints := InMemoryCheckpoints(0, True), step, values, step=step)
    with checkpoints.pin() as pinned:
        return Path(Snapshots(str(location)).write(*pinned).location)


def read(path):
    return safetensors.torch.load_file(path) if path.suffix == ".safetensors" else torch.load(path)


def assert_holds(path, model):
    (plain := build(seed=99)).load_state_dict(read(path), strict=True)
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.fixture
def run(tmp_path):
    def export_to(source, name="out.pt", attribute="model", step=None, keeps_prefixes=False):
        export(Export(str(source), str(tmp_path / name), attribute, step, keeps_prefixes))
        return tmp_path / name

    return export_to


@pytest.mark.parametrize("name", ["out.pt", "out.safetensors"])
def test_wrappers_come_off_and_other_attributes_need_no_classes(tmp_path, run, monkeypatch, name):
    def compiled(module):
        return Wrapper(_orig_mod=module)

    wrapped = compiled(Wrapper(module=build(0, compiled)))
    with monkeypatch.context() as briefly:
        briefly.setattr(collections, "Own", own := type("Own", (), {}), raising=False)
        own.__module__ = "collections"
        save(tmp_path, 1, model=wrapped.state_dict(), model_notes=[own(), torch.ones(3)])
    assert_holds(run(tmp_path, name), build(0))
    assert read(run(tmp_path, name, keeps_prefixes=True)).keys() == wrapped.state_dict().keys()
    with pytest.raises(ValueError, match="class must be on PYTHONPATH"):
        run(tmp_path, attribute="model_notes")


def test_which_snapshot_and_attribute(tmp_path, run, capsys):
    state = tmp_path / "state"
    folders = [
        save(state, step, model=None, net=build(step).state_dict(), options={"rate": 0.5})
        for step in (10, 20, 30)
    ]
    assert_holds(run(state, attribute="net"), build(30))
    assert_holds(run(f"file://{state}", attribute="net", step=10), build(10))
    assert_holds(run(shutil.copytree(folders[1], tmp_path / "best"), attribute="net"), build(20))
    flip_a_bit(folders[2] / TENSORS)
    assert_holds(run(state, attribute="net"), build(20))
    assert f"skipping the snapshot {folders[2]}: {TENSORS} is corrupt" in capsys.readouterr().err
    for message, source, options in [
        ("'model' is None; choose one of model, net, options with --attribute", state, {}),
        ("has no 'ema'", state, {"attribute": "ema"}),
        ("no good snapshot of step 15; it has steps 30, 20, 10", state, {"step": 15}),
        ("no good snapshot", tmp_path / "nowhere", {}),
        ("rate is not a tensor", state, {"attribute": "options", "name": "out.safetensors"}),
    ]:
        with pytest.raises(ValueError, match=message):
            run(source, **options)
    assert {each.name for each in tmp_path.iterdir()} == {"state", "best", "out.pt"}


def test_stored_formats(run, capsys):
    assert read(run(HERE / "snapshot_v1"))["weight"].tolist() == [[0.5, -1.0]]
    assert "tables" not in capsys.readouterr().err
    assert read(run(HERE / "snapshot_v2", attribute="spread"))["spread"].tolist() == [0, 1, 2]
    assert read(run(HERE / "snapshot_v2"))["dense"].tolist() == pytest.approx([0, -1, -1, -1, -1])
    assert "rows of parameter-server tables" in capsys.readouterr().err


def test_the_command_refuses_bad_outputs(jobs):
    for output, message in [("model.safetensor", "must end in"), ("no/model.pt", "cannot write")]:
        job = jobs.start("shoal", "export", HERE / "snapshot_v1", "-o", output)
        assert (job.wait(), message in job.stderr) == (2, True)


@pytest.mark.slow
def test_models_that_a_job_sharded_wrapped_and_compiled(jobs):
    source = """
        import torch
        from torch.distributed.fsdp import fully_shard
        from shoal.torch import elastic
        from elastic.test_export import build

        torch.distributed.init_process_group("shoal")
        sharded = build(0).float()
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(build(1)))
        state = elastic.TorchState(fully_shard(sharded), wrapped=wrapped)
        elastic.run(lambda state: state.commit())(state)
    """
    env = {"PYTHONPATH": str(CHECKOUT / "tests")}
    flags = ["--state-dir=state", "--preload=torch", "--heartbeat-timeout=60"]
    jobs.launch(3, source, *flags, env=env).succeed()
    jobs.start("shoal", "export", "state", "-o", "sharded.safetensors").succeed()
    assert_holds(jobs.folder / "sharded.safetensors", build(0))
    jobs.start("shoal", "export", "state", "--attribute=wrapped", "-o", "wrapped.pt").succeed()
    assert_holds(jobs.folder / "wrapped.pt", build(1))
