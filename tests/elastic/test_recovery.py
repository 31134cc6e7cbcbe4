"""Workers and nodes die, freeze, come and go, and the result stays that of one process."""

import json
import os
import signal

import psutil
import pytest

import shoal
from support.jobs import wait_until

ONCE = "state.steps == {} and not os.path.exists('done') and not open('done', 'w').close()"


def test_workers_are_replaced_in_their_slots_while_their_siblings_train_on(training):
    exits = f"if hvd.rank() == 1 and {ONCE.format(5)}: os._exit(0)"
    job = training.launch("-np 3 --min-np 1 --heartbeat-timeout 2", hook=exits, width=3000)
    job.wait_for("exited with status 0 before training had finished")
    training.wait_for_steps(job, 3)
    assert training.entries(job)[3][3] == 2
    spared = psutil.Process(training.member(job, 1)[0])
    victims = {training.kill(job, 0)}
    job.wait_for("after a fault", 2)
    training.wait_for_steps(job, 3)
    assert training.member(job, 0)[0] == spared.pid

    def usage():
        processes = (spared, spared.parent())
        maps = sum(
            "shoal-generation" in each.path for p in processes for each in p.memory_maps(False)
        )
        return [maps, *(count for p in processes for count in (p.num_fds(), p.num_threads()))]

    before = usage()
    for number in [signal.SIGSTOP, signal.SIGTERM, *[signal.SIGKILL] * 6]:
        victims.add(victim := training.kill(job, 2, number))
        wait_until(lambda pid=victim: not psutil.pid_exists(pid), "the victim's end")
        wait_until(lambda: training.member(job, 2)[0] not in victims, lambda: job.stderr)
        training.wait_for_steps(job, 3)
    assert "is stopped and holds up the job" in job.stderr
    wait_until(lambda: usage() <= before, lambda: f"{usage()} to fall to {before}")
    slots = {}
    for pid, _, _, _, local_rank, _ in training.entries(job):
        assert slots.setdefault(pid, local_rank) == local_rank < 3
    assert len(slots) == 3 + 1 + len(victims)
    training.finish(job, size=3)


def test_commits_outlive_all_of_a_nodes_workers(training):
    interrupts = f"if hvd.rank() == 0 and {ONCE.format(3)}: raise elastic.HostsUpdatedInterrupt"
    job = training.launch("-np 2 --min-np 2 --commit-interval 0", hook=interrupts, loaders=1)
    training.wait_for_steps(job, 2, count=30)
    for rank in (0, 1):
        training.kill(job, rank)
    job.wait_for("enter", 6)
    assert training.entries(job)[-1][-1] >= 20
    training.finish(job, size=2)


def test_drains_and_resizes_repeat_no_step(training, jobs):
    flags = "-np 4 --min-np 2 -H 127.0.0.1:2,127.0.0.2:1,127.0.0.3:1 --commit-interval 1000"
    job = training.launch(flags, width=3000)
    training.wait_for_steps(job, 4)

    def command(*words):
        done = jobs.start("shoal", *words, "--job", str(job.process.pid))
        return done.wait(), done.stdout + done.stderr

    for words, message in [
        (["resize", "1"], "below the job's --min-np of 2"),
        (["drain", "typo"], "it has 127.0.0.1, 127.0.0.2, 127.0.0.3"),
    ]:
        status, output = command(*words)
        assert (status, message in output) == (1, True), output
    for size in (3, 4):
        assert command("resize", str(size))[0] == 0
        training.wait_for_steps(job, size)
    assert command("drain", "127.0.0.1") == (0, "shoal: 127.0.0.1 has left the job\n")
    training.wait_for_steps(job, 2)
    assert "below its --min-np" in command("drain", "127.0.0.2")[1]
    training.finish(job, size=2)
    assert training.repeated_steps() == 0
    assert command("resize", "2") == (1, "shoal: no such elastic job is running here\n")


@pytest.mark.slow
def test_discovery_may_be_empty_fail_hang_and_replace_every_host(training, discovery):
    discovery("")
    flags = "-np 2 --min-np 2 --network-interface lo --start-timeout 4 --commit-interval 1000"
    job = training.launch(
        [*flags.split(), *discovery.flags, "--stall-check-warning-time-seconds=1"]
    )
    job.wait_for("for 2 workers; 0 can train")
    discovery(r"printf '\n\n127.0.0.1:1\r\n\n127.0.0.2\n'")
    training.wait_for_steps(job, 2)
    for code, message in [
        ("echo oops >&2; exit 3", "exited with status 3: oops"),
        ("echo 'a b c'", "line 1: cannot read 'b'"),
        ("sleep 1000", "took longer than 4 s"),
    ]:
        discovery(code)
        job.wait_for(message)
    assert len(training.entries(job)) == 2
    # An orderly removal takes the job below its minimum, and the replacement comes later.
    discovery("echo 127.0.0.2")
    job.wait_for("for 2 workers; 1 can train")
    # The last holder of the state must hand it over before it goes.
    discovery("echo 127.0.0.3:2")
    job.wait_for("127.0.0.2 has been drained")
    training.wait_for_steps(job, 2)
    training.finish(job, size=2)
    assert training.repeated_steps() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_slow_worker_stays_and_nothing_outlives_the_launcher(training, number):
    holds_the_gil = "__import__('ctypes').PyDLL(None).sleep(2)"
    hook = f"hvd.rank() == 1 and state.steps == 2 and {holds_the_gil}"
    job = training.launch("-np 2 --min-np 1 --heartbeat-timeout 1", hook=hook, loaders=1)
    training.wait_for_steps(job, 2, count=5)
    assert len(training.entries(job)) == 2
    job.process.send_signal(number)
    assert job.wait() == (130 if number == signal.SIGINT else -number)
    job.wait_until_gone()


def test_the_last_commit_is_lost_with_the_last_node(training):
    job = training.launch("-np 1 --min-np 1")
    training.wait_for_steps(job, 1)
    os.kill(training.member(job, 0)[1], signal.SIGKILL)
    assert job.wait() == 1
    assert "the training state is lost" in job.report


@pytest.mark.parametrize(
    ("flags", "hook", "calls", "message"),
    [
        ("", "hvd.allreduce(torch.ones(1 + hvd.rank()))", 2, "MismatchError: ranks disagree"),
        ("", "assert state.steps < 3 or hvd.rank(), 'a bug'", 6, "AssertionError: a bug"),
        ("--reset-limit 0", "hvd.rank() and os._exit(3)", 2, "limit of 0 resets is used up"),
        ("", "hvd.rank() and sys.exit(0)", 6, "status 0 before training had finished"),
    ],
    ids=["mismatch", "bug", "reset limit", "exit 0"],
)
def test_a_script_that_cannot_succeed_ends_the_job(training, flags, hook, calls, message):
    job = training.launch(f"-np 2 --min-np 2 --heartbeat-timeout 1 {flags}", hook=hook)
    assert job.wait() == 1
    assert message in job.report
    # Rank 0 moves to the survivor, so the failures may alternate between the two slots.
    assert calls <= len(training.entries(job)) <= (10 if calls > 2 else 2)


@pytest.mark.parametrize(
    ("flags", "source", "status", "message"),
    [
        ("-np 2", "sh.init(); print(sh.allreduce(np.ones(1), op=sh.Sum))", 0, "[1]<stdout>:[2.]"),
        ("-np 2", "import typo", 1, "No module named 'typo'"),
        ("-np 2 --preload typo", "", 1, "No module named 'typo'"),
        ("--host-discovery-script false", "", 1, "script exited with status 1"),
        (
            "--host-discovery-script true --elastic-timeout 0.5",
            "",
            1,
            "gave up after waiting 0.5 s",
        ),
        ("-np 1 --max-np 0", "", 2, "not a whole number above zero"),
        ("-np 3 --max-np 2", "", 2, "--max-np is 2, below the 3 ranks"),
        ("-np 1 --blacklist-cooldown-range 9 1", "", 2, "LOW <= HIGH"),
        ("-np 1 --state-dir /proc/nowhere", "", 2, "cannot use --state-dir /proc/nowhere"),
        ("-np 1 --state-dir typo://bucket", "", 2, "Protocol not known"),
        ("--join head:port --key-file none", "", 2, "cannot read none"),
    ],
)
def test_starting(jobs, flags, source, status, message):
    job = jobs.start(
        "launch", "--min-np=1", "--network-interface=lo", *flags.split(), jobs.script(source)
    )
    assert job.wait() == status, job.stderr
    assert message in job.stdout + job.stderr


def test_preloaded_workers_are_like_fresh_ones(jobs):
    source = """
        import json, random, torch
        draws = [random.random(), np.random.rand(), torch.rand(1).item()]
        print(json.dumps([draws, sys.argv[1:], __name__, sys.path[0], torch.get_num_threads()]))
        sh.init()
        assert sh.rank() == rank
        sh.barrier()
        sys.exit(5 * rank)
    """
    command = [
        "launch",
        "-np=2",
        "--preload=torch,numpy.random",
        "python",
        "-u",
        jobs.script(source),
    ]
    job = jobs.start(*command, "a b", env={"OMP_NUM_THREADS": "2"})
    assert job.wait() == 5
    (first, *rest), (second, *_) = (json.loads(job.lines(r)[0]) for r in range(2))
    assert not set(first) & set(second)
    assert rest == [["a b"], "__main__", str(jobs.folder), min(2, os.cpu_count())]
    refused = jobs.start("launch", "-np=1", "--preload=torch", "bash", "train.sh")
    assert refused.wait() == 2
    assert "--preload needs a command like" in refused.stderr


def test_shoal_run_returns_by_final_rank_and_callbacks_reach_newcomers(tmp_path, monkeypatch):
    def main():
        import time

        import torch

        import shoal.torch as hvd

        hvd.init()
        is_late, calls = os.path.exists(tmp_path / "killed"), []
        if is_late:
            with pytest.raises(ValueError, match=r"move this collective into that function"):
                hvd.barrier()
        state = hvd.elastic.ObjectState(sizes=[], big=torch.zeros(10**5))

        def on_reset():
            calls.append(hvd.size())
            state.sizes.append(hvd.size())
            state.big += 1

        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 0 and not os.path.exists(tmp_path / "killed"):
                (tmp_path / "killed").touch()
                os._exit(1)
            while state.sizes[-1:] != [2]:
                time.sleep(0.01)
                state.check_host_updates()

        state.register_reset_callbacks([on_reset])
        train(state)
        return hvd.rank(), hvd.local_rank(), calls, state.sizes, state.big.unique().tolist()

    monkeypatch.setenv("SHOAL_PRELOAD", "torch")
    results = shoal.run(main, num_proc=2, min_num_proc=2)
    assert results == [(0, 1, [2], [2], [1]), (1, 0, [], [2], [1])]


def test_a_model_that_is_made_inside_the_function_has_the_same_names_on_a_newcomer(jobs):
    source = """
        import torch, shoal.torch as hvd
        hvd.init()

        @hvd.elastic.run
        def train(state):
            state.entries += 1
            for distribute in (hvd.DistributedOptimizer, hvd.ShardedOptimizer):
                model = torch.nn.Linear(2, 2)
                plain = torch.optim.SGD(model.parameters())
                optimizer = distribute(plain, model.named_parameters())
                model(torch.ones(2)).sum().backward()
                optimizer.step()
            state.commit()
            if state.entries == 1 and hvd.rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            hvd.barrier()

        train(hvd.elastic.ObjectState(entries=0))
    """
    flags = ["--min-np=2", "--preload=torch", "--stall-check-shutdown-time-seconds=20"]
    assert "killed by SIGKILL" in jobs.launch(2, source, *flags).succeed().stderr


def test_a_users_own_state_is_rolled_back_and_given_to_a_newcomer(jobs):
    source = """
        import shoal.torch as hvd
        hvd.init()

        class Counter(hvd.elastic.State):
            count = saved = 0

            def save(self):
                self.saved = self.count

            def restore(self):
                self.count = self.saved

            def sync(self):
                self.count = hvd.broadcast_object(self.count)

        @hvd.elastic.run
        def train(state):
            if state.count == 0:
                state.count = 1
                state.commit()
                state.count = 100
                hvd.barrier()
                if hvd.rank() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
            return hvd.allgather_object(state.count)

        print(train(Counter()))
    """
    job = jobs.launch(2, source, "--min-np=2", "--preload=torch").succeed()
    assert job.stdout.count("[1, 1]") == 2


def test_a_rank_that_a_fault_kept_in_the_last_barrier_meets_the_others_in_the_next_loop(jobs):
    source = """
        from shoal._elastic import loop
        sh.init()

        def meet_too_late(name, meet=loop.meet):
            loop.meet = meet
            meet(name)
            sh.allreduce(np.ones(1), name="until the fault")

        @sh.elastic.run
        def train(state):
            state.loops += 1

        state = sh.elastic.ObjectState(loops=0)
        if rank == 1:
            loop.meet = meet_too_late
        train(state)
        if rank == 2:
            from shoal._collectives import session
            session.report("entered")
            os.kill(os.getpid(), signal.SIGKILL)
        train(state)
        print("loops", state.loops)
    """
    flags = ["--min-np=2", "--stall-check-shutdown-time-seconds=20"]
    assert jobs.launch(3, source, *flags).succeed().stdout.count("loops 2") == 2
