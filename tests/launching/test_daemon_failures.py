"""Whatever goes wrong inside a daemon reaches the user, with the node's name."""

import pytest

from support.ranks import logical_nodes

WAITS = "sh.init(); sh.barrier(); time.sleep(1000)"


@pytest.mark.parametrize("flags", [[], ["--min-np=2"]], ids=["fixed", "elastic"])
def test_a_daemon_that_cannot_import_torch_says_so(jobs, flags):
    (jobs.folder / "broken/torch").mkdir(parents=True)
    (jobs.folder / "broken/torch/__init__.py").write_text("raise OSError('libcudnn.so.9 is gone')")
    hosts, variables = logical_nodes([1, 1]), {"PYTHONPATH": str(jobs.folder / "broken")}
    job = jobs.launch(2, WAITS, "-H", hosts, *flags, env=variables)
    assert job.wait() == 1
    assert job.report.startswith("127.0.0.")
    assert "cannot import torch, which moves tensors between nodes" in job.report
    assert "libcudnn.so.9 is gone" in job.report


FAULTS = {
    "thread": "threading.Thread(target=lambda: 1 / 0).start()",
    "callback": "asyncio.get_running_loop().call_soon(lambda: 1 / 0)",
    "task": "node.kept = in_background(asyncio.to_thread(lambda: 1 / 0))",
}
PATCH = """
import asyncio, sys, threading
if "shoal.runtime.daemon" in sys.orig_argv:
    from shoal.runtime.base.failures import in_background
    from shoal.runtime.daemon.services import NodeServices

    def form(node, *arguments, original=NodeServices.form):
        {}
        return original(node, *arguments)

    NodeServices.form = form
"""


@pytest.mark.parametrize("kind", FAULTS)
def test_an_exception_that_nobody_catches_ends_the_job(jobs, kind):
    (jobs.folder / "sitecustomize.py").write_text(PATCH.format(FAULTS[kind]))
    job = jobs.launch(1, WAITS, env={"PYTHONPATH": str(jobs.folder)})
    assert job.wait() == 1
    assert job.report.startswith("localhost: its daemon failed: Traceback")
    assert "ZeroDivisionError" in job.report


def test_a_node_that_joins_says_why_its_daemon_cannot_start(jobs):
    (jobs.folder / "key").touch(mode=0o600)
    (jobs.folder / "key").write_text("k" * 32)
    code = "import sys, shoal.launcher.cli.main as m; sys.executable = '/gone'; m.launch_main()"
    job = jobs.start("python", "-c", code, "--join=127.0.0.1:1", "--key-file=key", "-np=1", "true")
    assert job.wait() == 1
    assert job.report.endswith(": cannot run /gone: No such file or directory\n")
