"""Joining and leaving, forked children, and stalls."""

import signal

import pytest

from support.jobs import wait_until

WARN = ("--stall-check-warning-time-seconds", "0.3")


@pytest.mark.parametrize("ranks", [None, 3])
def test_init_may_follow_shutdown_and_leaks_nothing(jobs, ranks):
    source = """
        import psutil, pytest
        for function in (sh.rank, sh.barrier, lambda: sh.allreduce(np.ones(1))):
            for error in (ValueError, sh.HorovodInternalError):
                with pytest.raises(error, match=r"call init"):
                    function()
        process, usage = psutil.Process(), set()
        for round in range(20):
            sh.init()
            assert sh.allreduce(np.ones(10**5), op=sh.Sum).min() == sh.size()
            handle = sh.allreduce_async(np.ones(1), name=f"only {rank}") if rank == 0 else None
            sh.barrier()
            sh.shutdown()
            sh.shutdown()
            assert not sh.is_initialized()
            usage.add((process.num_fds(), open("/proc/self/maps").read().count("memfd:shoal")))
        assert len(usage) == 1 and usage.pop()[1] == 0
        sh.init()
        assert rank or sh.synchronize(handle) is None
    """
    job = jobs.launch(ranks, source) if ranks else jobs.start("python", jobs.script(source))
    job.succeed()


def test_children_take_no_part(jobs):
    job = jobs.launch(
        2,
        """
        sh.init()
        if os.fork() == 0:
            print("child of", sh.rank(), "memfd:shoal" in open("/proc/self/maps").read())
            try:
                sh.barrier()
            except sh.HorovodInternalError as error:
                print(error)
            sys.exit()
        assert os.wait()[1] == 0
        joining = "import shoal.numpy as sh; sh.init()"
        print(subprocess.run([sys.executable, "-c", joining], capture_output=True).stderr)
        print(sh.allreduce(np.ones(10**5), op=sh.Sum).min())
        """,
    ).succeed()
    forked, refused, spawned, result = job.lines(1)
    assert forked == "child of 1 False"
    assert "a forked child" in refused
    assert "subprocess cannot call init()" in spawned
    assert result == "2.0"


def test_init_fails_if_a_rank_exits_without_it(jobs):
    job = jobs.launch(2, "if rank == 0: sh.init()")
    assert job.wait() == 1
    assert "init() waits for every rank, but rank 1 already exited" in job.report


def test_a_full_request_table_raises(jobs):
    job = jobs.launch(
        2,
        """
        sh.init()
        while rank == 0:
            sh.allreduce_async(np.ones(1))
        sh.barrier()
        """,
    )
    assert job.wait() == 1
    assert "16384 requests in flight, which is the limit" in job.report


def test_a_stall_names_ranks_and_tensors_and_the_job_can_go_on(jobs):
    job = jobs.launch(
        4,
        """
        sh.init()
        while rank in (1, 3) and not os.path.exists("go"):
            time.sleep(0.01)
        handles = [sh.allreduce_async(np.ones(1), name=name) for name in ("bias", "weight")]
        print([sh.wait(handle).item() for handle in handles])
        """,
        *WARN,
    )
    job.wait_for('for ranks 1, 3 in allreduce "bias", allreduce "weight"')
    (jobs.folder / "go").touch()
    assert job.succeed().lines(3) == ["[1.0, 1.0]"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("sh.init(); sh.barrier() if rank == 0 else signal.pause()", "for rank 1 in barrier #1"),
        ("sh.init() if rank == 0 else signal.pause()", "s for rank 1"),
    ],
)
def test_the_stall_limit_ends_the_job(jobs, source, message):
    job = jobs.launch(2, source, *WARN, "--stall-check-shutdown-time-seconds", "3")
    assert job.wait() == 1
    assert message in job.report
    assert job.stderr.count(message) > 1


def test_a_rank_that_is_stopped_in_a_transfer_is_named(jobs):
    job = jobs.launch(
        2,
        """
        sh.init()
        tensor = np.ones(10**7)
        print("ready")
        while not sh.broadcast_object(os.path.exists("enough")):
            assert sh.allreduce_(tensor).min() == 1
        """,
        *WARN,
    )
    job.wait_for("ready", 2)
    worker = job.worker(1)

    def caught_in_a_transfer():
        warnings = job.stderr.count("s for rank 1 in")
        worker.send_signal(signal.SIGSTOP)
        job.wait_for("s for rank 1 in", warnings + 1)
        worker.send_signal(signal.SIGCONT)
        return "for rank 1 in a transfer that is under way" in job.stderr

    wait_until(caught_in_a_transfer, "a stop in the middle of a transfer")
    (jobs.folder / "enough").touch()
    job.succeed()
