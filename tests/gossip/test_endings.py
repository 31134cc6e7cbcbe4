"""Point-to-point messages and windows when ranks are slow, finish at different times, or die."""

import sys

import pytest

from support.ranks import logical_nodes

ONE_AND_TWO_NODES = pytest.mark.parametrize("slots", [[3], [1, 2]], ids=["one", "two"])


def start(jobs, slots, source, *flags):
    return jobs.launch(sum(slots), source, "-H", logical_nodes(slots), *flags)


@ONE_AND_TWO_NODES
def test_ranks_outlive_one_that_has_finished_until_they_need_it(jobs, slots):
    source = """
        import networkx, psutil
        sh.init()
        sh.set_topology(networkx.DiGraph([(0, 1), (1, 2), (2, 1)]))
        x = np.full(40_000, float(rank))
        sh.win_create(x, "x")
        first = psutil.Process(sh.broadcast_object(os.getpid()))
        if rank == 0:
            sh.neighbor_allreduce(x)
            (held := sh.win_mutex("x")).__enter__()
            sh.shutdown()
            os._exit(0)
        first.wait(60)
        assert (sh.neighbor_allreduce(x) == [1, 1.5][rank - 1]).all()
        assert (sh.pair_gossip(np.repeat(x, 50), 3 - rank) == 1.5).all()
        if rank == 1:
            sh.win_get("x", {0: 1.0})
            print(sh.win_update("x", 1.0, {0: 5.0}, require_mutex=True)[0])
            try:
                sh.neighbor_allreduce(x)
            except sh.PeerLost as error:
                print(error)
    """
    assert start(jobs, slots, source).succeed().lines(1) == [
        "1.0",
        "unnamed neighbor_allreduce cannot finish: rank 0 has shut down or reached the end of its "
        "script",
    ]


@pytest.mark.slow
def test_a_daemon_that_a_worker_started_stays_for_slower_ranks(jobs):
    source = """
        import psutil
        sh.init()
        x = np.full(10**6, float(rank))
        sh.win_create(x, "x")
        first = psutil.Process(sh.broadcast_object(os.getpid(), 1))
        if rank != 1:
            while first.is_running() and first.status() != "zombie":
                time.sleep(0.01)
            assert (sh.pair_gossip(x, 2 - rank) == 1).all()
            sh.win_get("x", {1: 1.0})
            print("got", sh.win_update("x", 0.0, {1: 1.0})[0])
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]
    assert jobs.start(*torchrun, jobs.script(source)).succeed().stdout.count("1.0") == 2


@ONE_AND_TWO_NODES
def test_a_death_ends_every_wait_and_releases_its_mutex(jobs, slots):
    source = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sh.init(sh.FullyConnectedGraph)
        sh.win_create(x := np.ones(10**6), "x")
        if rank == 2:
            with sh.win_mutex("x", ranks=[1]):
                sh.barrier()
                time.sleep(0.3)  # A long wait takes another path than a short one.
                os.kill(os.getpid(), signal.SIGKILL)
        sh.barrier()
        if rank == 1:
            sh.win_update("x", require_mutex=True)
            print("updated")
        try:
            sh.neighbor_allreduce(x)
        except sh.PeerLost as error:
            print(error)
    """
    job = start(jobs, slots, source, "--grace-period=30")
    assert job.wait(25) == 137
    assert job.lines(1)[0] == "updated"
    assert job.stdout.count("rank 2 has died") == 2


@ONE_AND_TWO_NODES
def test_a_slow_reader_holds_its_sender_back_and_is_named(jobs, slots):
    source = """
        sh.init()
        sh.win_create(np.ones(1), "x")
        x = np.ones(1 << 13)
        if rank == 0:
            for sent in range(2000):
                print(sent)
                sh.neighbor_allreduce(x * sent, 1.0, {}, [1], False, name="news")
        elif rank == 1:
            with sh.win_mutex("x", ranks=[2]):
                sh.pair_gossip(x, 2)
                while not os.path.exists("go"):
                    time.sleep(0.01)
            for sent in range(2000):
                assert sh.neighbor_allreduce(x, 0.0, {0: 1.0}, [], False, name="news")[0] == sent
        else:
            sh.pair_gossip(x, 1)
            sh.win_update("x", require_mutex=True)
        sh.barrier()
    """
    job = start(jobs, slots, source, "--stall-check-warning-time-seconds=1")
    job.wait_for('neighbor_allreduce "news" on rank 0')
    job.wait_for('a mutex of window "x" on rank 2')
    assert "for rank 1 in" in job.stderr
    assert 200 < len(job.lines(0)) <= 257  # 16 MiB, in messages of 64 KiB.
    (jobs.folder / "go").touch()
    job.succeed()
