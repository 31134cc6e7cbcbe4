"""Scripts that own their loop start again, all together, after any change to an elastic job."""

import json
import os
import signal

import pytest

from support.jobs import wait_until

# It notes each start, and then sums the ranks until it is told to finish.
LOOP = """
    import json
    {meet}
    names = "RANK WORLD_SIZE LOCAL_RANK GROUP_RANK TORCHELASTIC_RESTART_COUNT".split()
    facts = [int(os.environ[name]) for name in names]
    assert total(rank) == sum(range(facts[1]))
    os.write(os.open("starts", os.O_WRONLY | os.O_APPEND | os.O_CREAT), (
        json.dumps([*facts, os.getpid(), os.getppid()]) + "\\n").encode())
    while not total(os.path.exists("finish")):
        time.sleep(0.02)
"""
ON_SHOAL = LOOP.format(
    meet="""sh.init()
    assert sh.rank() == rank
    total = lambda value: sh.allreduce(np.array([float(value)]), op=sh.Sum)[0]"""
)
ON_TORCH = LOOP.format(
    meet="""import torch, torch.distributed as dist
    dist.init_process_group(os.environ["BACKEND"])
    assert dist.get_rank() == rank
    def total(value):
        dist.all_reduce(tensor := torch.tensor([float(value)]))
        return tensor.item()"""
)


class Starts:
    def __init__(self, folder):
        self._path, self._seen = folder / "starts", 0

    def next(self, job, size, restarts):
        """Waits for the next attempt. Returns each rank's process and its daemon."""

        def read():
            assert job.process.poll() is None, job.stderr
            lines = self._path.read_text().splitlines() if self._path.exists() else []
            return lines[self._seen :] if len(lines) >= self._seen + size else None

        starts = sorted(map(json.loads, wait_until(read, lambda: job.stderr)))
        self._seen += size
        assert [(each[0], each[1], each[4]) for each in starts] == [
            (rank, size, restarts) for rank in range(size)
        ], job.stderr
        return [each[5:] for each in starts]

    def finish(self, *jobs):
        self._path.with_name("finish").touch()
        for job in jobs:
            job.succeed()


@pytest.mark.parametrize("backend", ["gloo", pytest.param("shoal", marks=pytest.mark.slow)])
def test_all_start_again_after_a_kill_a_resize_a_drain_and_a_lost_node(jobs, backend):
    hosts = "127.0.0.1:1,127.0.0.2:1,127.0.0.3:1"
    flags = ["--min-np=1", "-H", hosts, "--preload=torch", "--max-restarts=2"]
    flags += ["--blacklist-cooldown-range", "1000", "1000"]
    job, starts = jobs.launch(3, ON_TORCH, *flags, env={"BACKEND": backend}), Starts(jobs.folder)

    def command(*words):
        jobs.start("shoal", *words, f"--job={job.process.pid}").succeed()

    os.kill(starts.next(job, 3, restarts=0)[0][0], signal.SIGKILL)
    starts.next(job, 3, restarts=1)
    for size in (2, 3):
        command("resize", str(size))
        starts.next(job, size, restarts=1)
    command("drain", "127.0.0.1")
    os.kill(starts.next(job, 2, restarts=1)[0][1], signal.SIGKILL)
    starts.next(job, 1, restarts=2)
    starts.finish(job)
    assert [line for line in job.stderr.splitlines() if "start again" in line] == [
        f"shoal: {reason}; all workers start again, as {size}"
        for reason, size in [
            ("worker 0 on 127.0.0.1 was killed by SIGKILL (restart 1 of 2)", "3 ranks"),
            ("the job was resized", "2 ranks"),
            ("127.0.0.3 joined", "3 ranks"),
            ("127.0.0.1 was drained", "2 ranks"),
            ("127.0.0.2 was lost (restart 2 of 2)", "1 rank"),
        ]
    ]


def test_a_kill_is_survived_without_a_flag_and_no_daemon_loads_torch(jobs):
    job, starts = jobs.launch(3, ON_SHOAL, "--min-np=1"), Starts(jobs.folder)
    for restarts in range(4):
        worker, daemon = starts.next(job, 3, restarts)[restarts % 3]
        with open(f"/proc/{daemon}/maps") as maps:
            assert "libtorch" not in maps.read()
        os.kill(worker, signal.SIGKILL)
    starts.next(job, 3, restarts=4)
    starts.finish(job)


@pytest.mark.parametrize(("flags", "tries"), [([], 3), (["--max-restarts=0"], 1)])
def test_a_script_that_always_fails_ends_with_the_first_traceback(jobs, flags, tries):
    source = """
        import atexit
        atexit.register(time.sleep, 0.3 * rank)
        atexit.register(sh.shutdown)
        sh.init()
        print("try")
        assert rank == 0, "a bug"
        sh.barrier()
    """
    job = jobs.launch(2, source, "--min-np=1", *flags)
    assert job.wait() == 1
    assert job.report.startswith("worker 1 on ")
    assert "AssertionError: a bug" in job.report
    assert job.lines(1) == ["try"] * tries


def test_a_failure_before_elastic_run_or_after_anothers_end_makes_no_worker_late(jobs):
    source = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        sh.init()
        sh.barrier()  # A late worker could not.
        if attempt == 0 and rank == 1:
            os._exit(3)
        sh.barrier()
        if attempt == 1:
            sh.shutdown()
            time.sleep(0.3 * rank)
            sys.exit(rank)
        from shoal._elastic.loop import run
        from shoal._elastic.object_state import ObjectState
        run(lambda state: print("trained", attempt, sh.size()))(ObjectState(x=1))
    """
    assert jobs.launch(2, source, "--min-np=1").succeed().stdout.count("trained 2 2") == 2


def test_elastic_run_refuses_a_group_on_gloo(jobs):
    source = """
        import torch.distributed as dist, shoal.torch as hvd
        dist.init_process_group("gloo")
        hvd.init()
        print("try")
        hvd.elastic.run(lambda state: print("trained"))(hvd.elastic.ObjectState())
    """
    job = jobs.launch(2, source, "--min-np=1", "--preload=torch")
    assert job.wait() == 1
    assert 'call init_process_group("shoal")' in job.report
    assert job.lines(0) == ["try"]
