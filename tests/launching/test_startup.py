"""The command line, and what workers start with."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from shoal.runtime import _core
from shoal.runtime.base.machine import usable_cores


def test_ranks_and_variables(jobs):
    job = jobs.launch(
        3,
        """
        import json
        sh.init()
        sh.init()
        names = "rank size local_rank local_size machine_rank machine_size cross_rank cross_size"
        print(json.dumps([[getattr(sh, name)() for name in names.split()], dict(os.environ)]))
        assert "torch" not in sys.modules
        """,
        env={"OMP_NUM_THREADS": None, "RANK": "stale"},
    ).succeed()
    for rank in range(3):
        answers, variables = json.loads(job.lines(rank)[0])
        assert answers == [rank, 3, rank, 3, 0, 1, 0, 1]
        for name in ("RANK", "LOCAL_RANK", "ROLE_RANK", "HOROVOD_RANK", "HOROVOD_LOCAL_RANK"):
            assert variables[name] == str(rank)
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"):
            assert variables[name] == "3"
        assert (variables["GROUP_RANK"], variables["HOROVOD_CROSS_SIZE"]) == ("0", "1")
        assert variables["OMP_NUM_THREADS"] == str(max(1, usable_cores() // 3))


@pytest.mark.parametrize("preset", [None, "7"])
def test_the_thread_count_fits_the_cores_unless_it_is_set(jobs, preset):
    command = ["launch", "-np", "1", "printenv", "OMP_NUM_THREADS"]
    job = jobs.start(*command, env={"OMP_NUM_THREADS": preset}).succeed()
    assert job.lines(0) == [preset or str(usable_cores())]


def test_the_command_arrives_as_typed(jobs):
    script = jobs.script("print(ascii([os.environ['A'], *sys.argv[1:]]))")
    words = ["-np", "--help", "--", "$(true) 'x'\n", "", os.fsdecode(b"\xff")]
    job = jobs.start("shoal", "launch", "-np", "1", "A=b=c d", script, *words).succeed()
    assert job.lines(0) == [ascii(["b=c d", *words])]


def test_the_users_files_do_not_shadow_the_daemons_imports(jobs):
    (jobs.folder / "signal.py").write_text("raise SystemExit(9)")
    assert jobs.start("launch", "-np", "1", "echo", "fine").succeed().lines(0) == ["fine"]


def test_np_cpu(jobs):
    job = jobs.start("launch", "-np", "cpu", "printenv", "WORLD_SIZE").succeed()
    assert job.lines(0) == [str(usable_cores())]


@pytest.mark.parametrize("gpus", [0, 3])
def test_np_gpu_asks_the_driver(jobs, gpus):
    source = f"""
        int cuInit(int flags) {{ return 0; }}
        int cuDeviceGetCount(int* count) {{ *count = {gpus}; return 0; }}
    """
    compiler = ["gcc", "-shared", "-x", "c", "-", "-o", jobs.folder / "libcuda.so.1"]
    subprocess.run(compiler, input=source, text=True, check=True, timeout=60)
    job = jobs.start("launch", "-np", "gpu", "echo", env={"LD_LIBRARY_PATH": str(jobs.folder)})
    assert job.wait() == (0 if gpus else 2)
    assert job.stdout.count("<stdout>") == gpus
    assert ("no CUDA GPU is visible" in job.stderr) == (gpus == 0)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("-np 0 true", 2, "'0' is not a whole number above zero, 'gpu' or 'cpu'"),
        ("-np 5000 true", 2, "holds at most 1024 ranks"),
        ("-np 2", 2, "give the command to run"),
        ("-np 2 --show-ranks 1-2 true", 2, "names rank 2, but the last rank is 1"),
        ("-np 2 --show-ranks x true", 2, "'x' is not a rank"),
        ("-np 2 --grace-period nan true", 2, "'nan' is not a number"),
        ("-np 2 --nonsense true", 2, "unrecognized arguments: --nonsense"),
        ("-np 2 no-such-program", 127, "cannot run no-such-program: No such file"),
        ("-np 2 /dev/null", 126, "cannot run /dev/null: Permission denied"),
    ],
)
def test_mistakes_are_named(jobs, arguments, status, message):
    job = jobs.start("launch", *arguments.split())
    assert job.wait() == status
    assert message in job.stderr
    assert "Traceback" not in job.stderr


def test_an_idle_job_sleeps_and_keeps_to_itself(jobs):
    job = jobs.launch(
        2,
        """
        import resource
        sh.init()
        sh.allreduce(np.ones(10**6))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        time.sleep(1)
        print("woke", resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
        signal.pause()
        """,
    )
    job.wait_for("woke", 2)
    assert all(int(job.lines(rank)[0].split()[1]) < 10 for rank in range(2))
    for process in job.processes():
        assert not any("libtorch" in mapped.path for mapped in process.memory_maps())
        listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
        assert all(connection.laddr.ip == "127.0.0.1" for connection in listening)
    job.process.terminate()
    job.wait()


def test_the_extension_links_no_torch_library():
    linked = subprocess.run(["ldd", _core.__file__], capture_output=True, text=True, check=True)
    assert "libstdc++" in linked.stdout
    assert "torch" not in linked.stdout
    assert "c10" not in linked.stdout


def test_a_tiny_dev_shm_does_not_matter(jobs):
    unshare = ["unshare", "--mount"] + (["--map-root-user"] if os.geteuid() else [])
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    script = jobs.script("sh.init(); print(sh.allreduce(np.ones(12_500_000), op=sh.Sum).min())")
    shell = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec launch -np 2 "$@"'
    job = jobs.start(*unshare, "sh", "-c", shell, "sh", sys.executable, script).succeed()
    assert job.lines(1) == ["2.0"]
