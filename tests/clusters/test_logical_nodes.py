"""Several nodes on this machine, which needs neither root nor ssh."""

import asyncio
import os
import signal
import socket
import sys

import psutil
import pytest

import shoal
from shoal.runtime import _core
from support.ranks import logical_nodes


def on_nodes(jobs, slots, source, *flags, **options):
    return jobs.launch(sum(slots), source, "-H", logical_nodes(slots), *flags, **options)


def test_each_name_is_a_node_and_only_loopback_listens(jobs, exercise):
    source = f"import runpy; runpy.run_path({exercise[1]!r}); signal.pause()"
    hosts = f"localhost:2,{socket.gethostname()}:1,[::1]:1"
    job = jobs.launch(4, source, "-H", hosts)
    job.wait_for("places:")
    expected = ["/0/0", "/0/1", "/1/0", "/2/0"]
    assert job.lines(0)[0].replace(socket.gethostname(), "").split()[1:] == expected
    sockets = [each for process in job.processes() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert not any(process.name() == "ssh" for process in job.processes())
    job.process.terminate()
    job.wait()


@pytest.mark.parametrize("engine", ["gloo", "gloo-workers"])
def test_ranks_may_leave_right_after_their_last_collective_and_join_again(jobs, engine):
    source = """
        import psutil
        daemon = psutil.Process().parent()

        def usage_after(rounds, seconds):
            for round in range(rounds):
                sh.init()
                count = 3 if round % 3 == 0 else 10**6
                assert (sh.allreduce(np.ones(count), op=sh.Sum) == 4).all()
                sh.shutdown()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                yield np.array([daemon.num_fds(), daemon.num_threads(), psutil.Process().num_fds()])
                time.sleep(0.02)

        # A daemon keeps each generation's connections, and a thread, for a moment after its end.
        *_, early = usage_after(5, 0.5)
        # A rank on the same node may be connected or not. A leak in each round would add five.
        assert any((late - early <= [1, 0, 0]).all() for late in usage_after(8, 20)), early
    """
    job = on_nodes(jobs, [1, 2, 1], source, env={"SHOAL_ENGINE": engine}).succeed(120)
    assert job.stderr == ""


@pytest.mark.parametrize("engine", ["gloo", "gloo-workers"])
def test_a_death_fails_the_collectives_of_every_node(jobs, engine):
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sh.init()
        try:
            for step in range(1000):
                handle = sh.allreduce_async(np.ones(3 * 10**6))
                if (rank, step) == (2, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                sh.wait(handle)
        except sh.PeerLost:
            print("lost")
    """
    job = on_nodes(jobs, [1, 2, 1], source, "--grace-period", "1000", env={"SHOAL_ENGINE": engine})
    assert job.wait() == 137
    assert job.report.startswith("rank 2 failed first on 127.0.0.2")
    assert [job.lines(rank) for rank in (0, 1, 3)] == [["lost"]] * 3


def test_a_stall_names_the_missing_ranks_of_every_node(jobs):
    source = """
        sh.init()
        handles = [sh.allreduce_async(np.ones(1), name=name) for name in {
            0: ["a"], 1: ["a"], 2: ["a", "b"], 3: [], 4: [],
        }[rank]]
        signal.pause()
    """
    job = on_nodes(jobs, [2, 2, 1], source, "--stall-check-warning-time-seconds", "0.5")
    job.wait_for('for ranks 3, 4 in allreduce "a"')
    job.wait_for('for ranks 0, 1, 3, 4 in allreduce "b"')
    job.process.send_signal(signal.SIGINT)
    assert job.wait() == 130


def test_max_restarts_starts_every_worker_again(jobs):
    source = """
        import torch.distributed as dist
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group("gloo")
        sh.init()
        print(attempt, os.environ["TORCHELASTIC_MAX_RESTARTS"], sh.allreduce(np.ones(10**5))[0])
        sh.barrier()
        if (rank, attempt) == (1, 0):
            os._exit(4)
        dist.barrier()
        dist.destroy_process_group()
    """
    job = on_nodes(jobs, [1, 1], source, "--max-restarts", "2").succeed(120)
    assert job.lines(0) == ["0 2 1.0", "1 2 1.0"]
    assert "exited with status 4; restart 1 of 2" in job.stderr


def test_restarts_run_out(jobs):
    job = jobs.start("launch", "-np", "1", "--max-restarts=2", "sh", "-c", "echo try; exit 9")
    assert job.wait() == 9
    assert job.lines(0) == ["try"] * 3


def test_nodes_per_machine_is_read_at_init(jobs):
    source = """
        os.environ["BLUEFOG_NODES_PER_MACHINE"] = "2"
        sh.init()
        print(sh.machine_rank(), sh.machine_size(), sh.local_rank(), sh.allreduce(np.array(rank)))
    """
    assert jobs.launch(4, source).succeed().lines(3) == ["1 2 1 1"]


def describe_rank(scale, offset=0):
    import shoal.numpy as sh

    sh.init()
    return sh.allreduce([sh.rank()], op=sh.Sum).item() * scale + offset + sh.rank()


@pytest.mark.parametrize("where", [{}, {"hosts": "localhost:2,127.0.0.2:1"}, {"use_mpi": True}])
def test_run_returns_results_by_rank(where):
    async def as_in_a_notebook():
        return shoal.run(describe_rank, (10,), {"offset": 100}, num_proc=3, **where)

    assert asyncio.run(as_in_a_notebook()) == [130, 131, 132]


def test_run_raises_with_the_cause():
    with pytest.raises(RuntimeError, match=r"(?s)rank 1 failed first.*ZeroDivisionError"):
        shoal.run(lambda: 1 / (int(os.environ["RANK"]) - 1), num_proc=2)
    with pytest.raises(RuntimeError, match="exited before its function returned"):
        shoal.run(sys.exit)
    for arguments, message in [
        ({"hosts": "a:1", "hostfile": "hosts"}, "not allowed with"),
        ({"use_gloo": True, "use_mpi": True}, "not allowed with"),
        ({"hosts": "localhost:1", "num_proc": 2}, "only 1 slots"),
    ]:
        with pytest.raises(ValueError, match=message):
            shoal.run(print, **arguments)


DEEP_TREE = """
    import pytest
    sh.init()
    state = sh.elastic.NumpyState(step=0)

    @sh.elastic.run
    def train(state):
        rank, size = sh.rank(), sh.size()
        print("rank", rank, "of", size, "has daemon", os.getppid(), flush=True)
        names = np.random.default_rng(rank).permutation(20)
        start = lambda n: sh.allreduce_async(np.full(n**4, rank + n), name=str(n), op=sh.Sum)
        started = dict(zip(names, map(start, names)))
        for n, handle in started.items():
            assert (sh.wait(handle) == sum(range(size)) + size * n).all()
        assert np.array_equal(sh.allgather(np.full(rank, rank)), np.repeat(*[range(size)] * 2))
        assert sh.broadcast(np.array(rank), size - 1) == size - 1
        with pytest.raises(sh.MismatchError, match=f"but .2,?. on rank {size - 1}"):
            sh.allreduce(np.ones(1 + (rank == size - 1)))
        for step in range(rank):
            count = sh.allreduce(np.ones(1 + step % 2 * 9000), name="left", op=sh.Sum)[0]
            assert count == size - 1 - step
        assert sh.join() == size - 1
        print("checked", size, flush=True)
        while size == 8:
            sh.allreduce(np.ones(1))
            time.sleep(0.01)

    train(state)
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_tree_of_two_levels_agrees_and_outlives_a_node_in_its_middle(jobs):
    flags = ["-H", logical_nodes([1] * 8), "--min-np=2", "--blacklist-cooldown-range", "999", "999"]
    job = jobs.launch(8, DEEP_TREE, *flags)
    job.wait_for("checked 8", 8)
    inner = next(node for node in range(1, 8) if _core.place_in_tree(node, 8)[1])
    (line,) = [each for each in job.stdout.splitlines() if f"rank {inner} of 8" in each]
    os.kill(int(line.split()[-1]), signal.SIGKILL)
    assert job.succeed().stdout.count("checked 7") == 7
