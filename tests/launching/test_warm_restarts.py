"""`--max-restarts` forks the new workers from a process that has the script's libraries."""

import json
import textwrap

import pytest

# Rank 1 dies in the first attempts, once its imports have been noted.
CRASH = """
import threading
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def until_noted():
    while any(each.name == "shoal-imports" for each in threading.enumerate()):
        time.sleep(0.02)
"""
# Each library's source, and its `value` in a new worker of rank 1. The script sets the colours.
LIBRARIES = {
    "plain": ("value = dict(os.environ).get('SHAPE', 'round')", "round"),
    "ranked": ("value = os.environ.get('RANK')", "1"),
    "dependent": ("from ranked import value", "1"),
    "configured": ("value = os.environ.get('COLOUR')", "red"),
    "prefixed": ("value = [v for k, v in os.environ.items() if k[:9] == 'PREFIXED_']", ["red"]),
    "shadowed": ("from settings import value", "own"),
    "threaded": (
        "import threading; thread = threading.Thread(target=threading.Event().wait, daemon=True)\n"
        "thread.start(); value = None",
        None,
    ),
    "reading": ("file = open(__file__); value = None", None),
    "failing": ("import __main__; value = __main__.attempt", 1),
}
IMPORTS = """
    import importlib, json
    from shoal.runtime.base import import_journal
    {before}
    import_journal.keep_if_asked()  # As `import torch` does.
    os.environ["COLOUR"] = os.environ["PREFIXED_COLOUR"] = "red"
    sys.path.insert(0, "own")
    found = {{name: importlib.import_module(name) for name in {names}}}
    until_noted()
    sh.init()
    sh.barrier()
    {crash}
    if rank == 1 and attempt == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    sh.barrier()
    print(json.dumps({{name: [m.value, m.pid != os.getpid()] for name, m in found.items()}}))
"""


def restart(jobs, names, *flags, before="", crash=""):
    """Checks each library's value. Returns the job, and those that the worker was born with."""
    for folder in ("site-packages", "own"):
        (jobs.folder / folder).mkdir()
        (jobs.folder / folder / "settings.py").write_text(f"value = {folder!r}")
    for name in names:
        source = f"import os\npid = os.getpid()\n{LIBRARIES[name][0]}\n"
        (jobs.folder / "site-packages" / f"{name}.py").write_text(source)
    source = CRASH + textwrap.dedent(IMPORTS).format(names=names, before=before, crash=crash)
    variables = {"PYTHONPATH": str(jobs.folder / "site-packages")}
    job = jobs.launch(2, source, "--max-restarts=1", *flags, env=variables).succeed()
    found = json.loads(job.lines(1)[0])
    assert {name: found[name][0] for name in names} == {name: LIBRARIES[name][1] for name in names}
    return job, [name for name in names if found[name][1]]


@pytest.mark.parametrize(
    ("unfit", "flags"),
    [
        (["ranked", "dependent", "configured", "shadowed"], []),
        (["threaded", "reading", "failing", "prefixed"], ["--min-np=1"]),
    ],
)
def test_a_library_that_a_fork_would_get_wrong_is_left_to_the_workers(jobs, unfit, flags):
    assert restart(jobs, [*unfit, "plain"], *flags)[1] == ["plain"]


@pytest.mark.parametrize(
    ("flags", "before"),
    [(["--no-warm-restarts"], ""), ([], "os.environ['OMP_NUM_THREADS'] = '77'")],
)
def test_a_restart_is_cold_if_asked_or_if_the_script_tunes_a_native_library(jobs, flags, before):
    assert restart(jobs, ["plain"], *flags, before=before)[1] == []


def test_the_job_outlives_the_process_that_it_forks_from(jobs):
    crash = (
        "import psutil; [p.kill() or p.wait() for p in psutil.Process().parent().children() "
        "if rank and not attempt and 'shoal.runtime.daemon.fork_server' in p.cmdline()]"
    )
    job, warm = restart(jobs, ["plain"], crash=crash)
    assert warm == []
    assert "they will be cold" in job.stderr


LOOP = """
    was_warm = "torch._dynamo" in sys.modules
    import torch
    torch.manual_seed(0)
    data = torch.randn(12, 2, 4).double()
    def build():
        torch.manual_seed(1)
        model = torch.nn.Linear(4, 1).double()
        return model, torch.optim.Adam(model.parameters(), lr=0.1)
    model, optimizer = build()
    first = 0
    if os.path.exists("checkpoint"):
        first, weights, moments = torch.load("checkpoint")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    {prepare}
    for step in range(first, len(data)):
        if (attempt, step) in [(0, 4), (1, 8)]:
            until_noted()
            torch.distributed.barrier()
            if rank == attempt:
                os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        backward(wrapped(data[step, rank]).square().mean())
        optimizer.step()
        if rank == 0:
            torch.save([step + 1, model.state_dict(), optimizer.state_dict()], "draft")
            os.replace("draft", "checkpoint")
    alone, adam = build()
    for batch in data:
        adam.zero_grad()
        alone(batch).square().mean().backward()
        adam.step()
    torch.testing.assert_close(model.weight, alone.weight)
    print(first, was_warm, is_main)
    torch.distributed.destroy_process_group()
"""
PREPARATIONS = {
    "ddp": """torch.distributed.init_process_group("gloo")
    wrapped, backward = torch.nn.parallel.DistributedDataParallel(model), torch.Tensor.backward
    is_main = torch.distributed.get_rank() == 0""",
    "accelerate": """from accelerate import Accelerator
    accelerator = Accelerator(cpu=True)
    wrapped, optimizer = accelerator.prepare(model, optimizer)
    backward, is_main = accelerator.backward, accelerator.is_main_process""",
    "fabric": """from lightning.fabric import Fabric
    from lightning.fabric.utilities import rank_zero_only
    is_main = rank_zero_only.rank == 0  # It is read on import.
    fabric = Fabric(accelerator="cpu", devices=2, precision="64-true")
    fabric.launch()
    wrapped, optimizer = fabric.setup(model, optimizer)
    backward = fabric.backward""",
}


@pytest.mark.parametrize(
    "kind",
    ["ddp", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("accelerate", "fabric"))],
)
def test_a_script_that_owns_its_loop_resumes_from_its_own_checkpoint(jobs, kind):
    source = CRASH + textwrap.dedent(LOOP.format(prepare=PREPARATIONS[kind]))
    job = jobs.launch(2, source, "--max-restarts=2").succeed(240)
    assert (job.lines(0), job.lines(1)) == (["8 True True"], ["8 True False"])
