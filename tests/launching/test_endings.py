"""However a job ends, its first failure is shown and nothing is left."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

# Each worker starts a grandchild that detaches and ignores SIGTERM, and one that leaks a file.
UNRULY = """
    from multiprocessing import shared_memory
    leaked = shared_memory.SharedMemory(f"{os.environ['TEST_JOB']}-{rank}", create=True, size=1)
    subprocess.run("setsid -f sh -c 'trap \\"\\" TERM INT; sleep 1000'", shell=True, check=True)
    sh.init()
"""
STUBBORN = (
    UNRULY
    + """
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: print("ignored"))
    print("ready")
    while True:
        time.sleep(1)
"""
)


def leaked_files(job):
    return list(Path("/dev/shm").glob(f"{job.marker}*"))


@pytest.mark.parametrize("status", [0, 3])
def test_nothing_outlives_the_launcher(jobs, status):
    job = jobs.launch(2, f"{UNRULY}\n    sys.exit({status} * rank)")
    assert job.wait() == status
    assert not job.processes()
    assert not leaked_files(job)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_signal_to_the_launchers_group(jobs, number):
    job = jobs.launch(2, STUBBORN, "--grace-period", "0.3")
    job.wait_for("ready", 2)
    assert len(leaked_files(job)) == 2
    os.killpg(job.process.pid, number)
    if number == signal.SIGKILL:
        job.wait_until_gone()
    else:
        assert job.wait() == 128 + number
        assert job.report == f"stopped by {number.name}\n"
    assert not job.processes()
    assert not leaked_files(job)


def test_a_second_ctrl_c_cuts_the_grace_period_short(jobs):
    job = jobs.launch(2, STUBBORN, "--grace-period", "1000")
    job.wait_for("ready", 2)
    job.process.send_signal(signal.SIGINT)
    job.wait_for("ignored", 2)
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130


def test_a_handler_has_the_grace_period_to_finish(jobs):
    job = jobs.launch(
        2,
        """
        def save(*_):
            print("saved", sh.allreduce(np.ones(1), name="save", op=sh.Sum))
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
        sh.init()
        print("ready")
        sh.allreduce(np.ones(1), name=f"never on rank {1 - rank}")
        """,
        *("--grace-period", "1000"),
    )
    job.wait_for("ready", 2)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for("warned", 2)
    job.process.terminate()
    assert job.wait() == 143
    assert job.lines(0) == job.lines(1) == ["ready", "warned", "saved [2.]"]


def test_ctrl_c_interrupts_a_blocked_collective_and_leaves_the_ranks_in_step(jobs):
    job = jobs.launch(
        3,
        """
        sh.init()
        tensor = np.ones(10**6)
        try:
            if rank == 0:
                sh.allreduce_(tensor, op=sh.Sum)
            elif rank == 1:
                sh.wait(sh.allreduce_async(tensor, name="alone"))
            else:
                print("asleep", file=sys.stderr)
                time.sleep(1000)
        except KeyboardInterrupt:
            print(tensor.max(), sh.allgather(np.array([rank])))
        """,
        *("--grace-period", "1000", "--stall-check-warning-time-seconds", "0.2"),
    )
    job.wait_for("for ranks 1, 2 in unnamed allreduce #1")
    job.wait_for('for ranks 0, 2 in allreduce "alone"')
    job.wait_for("asleep")
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130
    assert [job.lines(rank) for rank in range(3)] == [["1.0 [0 1 2]"]] * 3


@pytest.mark.parametrize("victim", ["daemon", "supervisor"])
def test_nothing_outlives_the_daemon(jobs, victim):
    job = jobs.launch(2, STUBBORN, "--grace-period", "0.3")
    job.wait_for("ready", 2)
    (supervisor,) = [process for process in job.processes() if process.ppid() == job.process.pid]
    (daemon,) = supervisor.children()
    if victim == "supervisor":
        supervisor.kill()
        job.process.kill()
        job.wait_until_gone()
    else:
        daemon.kill()
        assert job.wait() == 1
        assert "daemon" in job.report
        assert "status 137" in job.report
    assert not job.processes()


def test_workers_abort_by_themselves_when_the_daemon_dies(jobs):
    job = jobs.launch(
        2,
        """
        sh.init()
        print("ready")
        try:
            sh.allreduce(np.ones(1), name=f"only {rank}")
        except sh.PeerLost as error:
            open(f"error{rank}", "w").write(str(error))
        """,
    )
    job.wait_for("ready", 2)
    daemon = job.worker(0).parent()
    daemon.parent().kill()
    daemon.kill()
    job.wait_until_gone()
    # The first worker to notice may leave before the second does.
    errors = [(jobs.folder / f"error{rank}").read_text() for rank in range(2)]
    assert all("this node's daemon has died" in error for error in errors)


@pytest.mark.parametrize(
    ("fault", "status", "expected"),
    [
        ("{}['key']", 1, ["exited with status 1", "Traceback", "in fail", "KeyError: 'key'"]),
        ("sys.exit('no data')", 1, ["exited with status 1", "no data"]),
        ("sys.exit(7)", 7, ["exited with status 7"]),
        ("os.kill(os.getpid(), 9)", 137, ["was killed by SIGKILL"]),
        ("__import__('ctypes').string_at(0)", 139, ["was killed by SIGSEGV", "in fail"]),
    ],
)
def test_the_first_failure_is_shown_last(jobs, fault, status, expected):
    job = jobs.launch(
        4,
        f"""
        def fail():
            {fault}
        sh.init()
        for step in range(1000):
            if (rank, step) == (2, 5):
                fail()
            sh.allreduce(np.ones(10**5))
        """,
        *("--show-ranks", "0"),
    )
    assert job.wait() == status
    assert job.report.startswith("rank 2 failed first")
    assert all(text in job.report for text in expected), job.report
    assert "PeerLost" not in job.report


def test_the_cause_is_reported_even_if_its_victims_exit_first(jobs):
    job = jobs.launch(
        2,
        """
        import psutil
        sh.init()
        pids = sh.allgather_object(os.getpid())
        if rank == 1:
            sh.shutdown()
            while psutil.pid_exists(pids[0]):
                time.sleep(0.01)
            sys.exit(5)
        sh.barrier()
        """,
    )
    assert job.wait() == 5
    assert job.report.startswith("rank 1 failed first")


def test_a_rank_that_ends_early_fails_those_that_need_it(jobs):
    job = jobs.launch(2, "sh.init()\nif rank == 0: sh.allreduce(np.ones(1), name='extra')")
    assert job.wait() == 1
    assert 'allreduce "extra" cannot' in job.report
    assert "rank 1 has shut down or reached the end of its script" in job.report


@pytest.mark.parametrize("reader", ["closes", "stops reading"])
def test_a_reader_that_goes_away_does_not_hang_the_job(jobs, reader):
    job = jobs.start("launch", "-np", "2", "yes", stdout=subprocess.PIPE)
    assert job.process.stdout.readline().endswith(b"<stdout>:y\n")
    if reader == "closes":
        job.process.stdout.close()
        assert job.wait() == 128 + signal.SIGPIPE
    else:
        job.process.terminate()
        assert job.wait() == 128 + signal.SIGTERM
        job.process.stdout.close()
