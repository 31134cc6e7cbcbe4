"""What differs between ranks, and what `state_dict` leaves out, is kept too."""

import os
import re
import signal

TORCH = """
        import random, torch
        import shoal.torch as hvd
        from shoal.torch import elastic
        hvd.init()

        def once(name, condition):
            return condition and not os.path.exists(name) and not open(name, "w").close()
"""


def test_each_ranks_generators_and_own_values_go_on_after_a_stop_a_kill_and_a_resize(jobs):
    source = """
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1337 + hvd.rank())
        apart = torch.Generator().manual_seed(hvd.rank())
        state = elastic.TorchState(n=0, draws=[], default=torch.default_generator, apart=apart)
        state.keep_per_rank("draws")

        @elastic.run
        def train(state):
            while state.n < int(sys.argv[1]):
                state.draws += [torch.rand((), dtype=float).item(), np.random.rand()]
                state.draws += [random.random()]
                if once("killed", state.n == 25 and hvd.rank() == 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                hvd.barrier()
                state.n += 1
                state.step_done()

        train(state)
        print(*state.draws)
    """
    script = jobs.script(TORCH + source)

    def run(ranks, steps, folder="state"):
        flags = [f"-np={ranks}", f"--min-np={ranks}", "--preload=torch", f"--state-dir={folder}"]
        return jobs.start("launch", *flags, "python", script, str(steps))

    def draws(job, ranks):
        return [job.succeed().lines(rank)[-1].split() for rank in range(ranks)]

    first, undisturbed = run(2, 10), run(2, 20, "other")
    assert "call state.keep_per_rank('apart')" in first.succeed().stderr
    assert draws(run(2, 20), 2) == draws(undisturbed, 2)
    everyones = draws(run(4, 40), 4)
    # Two ranks start with none, and the one that replaces the victim too.
    assert sorted(map(len, everyones)) == [45, 60, 60, 120]
    assert len({each for own in everyones for each in own}) == 285


def test_values_that_only_rank_zero_sets_outlive_it(jobs):
    source = """
        @elastic.run
        def train(state):
            print("rank", hvd.rank(), "is", os.getpid(), "of", hvd.size())
            while not hvd.broadcast_object(os.path.exists("stop")):
                state.n += 1
                if hvd.rank() == 0 and once(f"best{hvd.size()}", state.n > 5):
                    state.best += [hvd.size()]
                    state.weights = torch.full([10**5], float(len(state.best)))
                    state.set_at = state.n
                if state.best[-1:] == [hvd.size()] and state.n > state.set_at + 40:
                    print("settled at", hvd.size())
                time.sleep(0.03)
                state.step_done()
            print("best", state.best, state.weights.unique().item())

        train(elastic.TorchState(n=0, best=[], weights=None, set_at=0))
    """
    flags = ["--min-np=1", "--preload=torch", "-H", "127.0.0.1:1,127.0.0.2:1,127.0.0.3:1"]
    flags += ["--commit-interval=1000", "--blacklist-cooldown-range", "300", "300"]
    job = jobs.launch(3, TORCH + source, *flags)
    job.wait_for("settled at 3")
    jobs.start("shoal", "drain", "127.0.0.1", "--job", str(job.process.pid)).succeed()
    job.wait_for("settled at 2")
    (pid,) = re.findall(r"rank 0 is (\d+) of 2", job.stdout)
    (worker,) = (each for each in job.processes() if each.pid == int(pid))
    os.kill(worker.ppid(), signal.SIGKILL)
    job.wait_for("settled at 1")
    (jobs.folder / "stop").touch()
    assert "best [3, 2, 1] 3.0" in job.succeed().stdout
    assert "from the survivors' step" in job.stderr


def test_a_rollback_undoes_a_thawed_layer_and_an_added_group(jobs):
    source = """
        torch.manual_seed(0)
        layers = [torch.nn.Linear(2, 2) for _ in range(3)]
        model = torch.nn.Sequential(*layers, torch.nn.Dropout(0.0))
        model[0].requires_grad_(False)
        adam = torch.optim.Adam(model[:2].parameters())
        optimizer = hvd.DistributedOptimizer(adam, model.named_parameters())

        @elastic.run
        def train(state):
            print(state.n, model[0].weight.requires_grad, len(optimizer.param_groups), model[3].p)
            while state.n < 6:
                if state.n == 2:
                    model[0].requires_grad_(True)
                    optimizer.add_param_group({"params": model[2].parameters()})
                    model[3].p += 0.25
                if once(f"killed{state.n}", state.n in (4, 5) and hvd.rank() == 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                model.zero_grad()
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                state.n += 1
                hvd.barrier()
                if state.n in (1, 5):
                    state.commit()

        train(elastic.TorchState(model, optimizer, n=0))
    """
    job = jobs.launch(2, TORCH + source, "--min-np=2", "--preload=torch").succeed()
    entries = re.findall(r">:(.*)\n", job.stdout)
    assert set(entries) == {"0 False 1 0.0", "1 False 1 0.0", "5 True 2 0.25"}


def test_two_ranks_that_differ_roll_back_once_and_no_more(jobs):
    source = """
        model = torch.nn.Linear(2, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))

        @elastic.run
        def train(state):
            print("from", state.n)
            while state.n < 8:
                optimizer.zero_grad()
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                if hvd.rank() and (once("flipped", state.n == 2) or state.n == 5):
                    model.bias.data += 1
                state.n += 1
                time.sleep(0.1)
                state.step_done()
                state.commit()

        train(elastic.TorchState(model, optimizer, n=0))
    """
    job = jobs.launch(2, TORCH + source, "--min-np=2", "--preload=torch").succeed()
    assert job.stderr.count("differed in model.bias, with no majority, so the job rolls back") == 2
    assert job.stderr.count("the job goes on. That keeps happening") >= 1
    assert job.lines(0) == ["from 0", "from 2", "from 5"]


def test_a_rank_that_exits_alone_is_not_waited_for_and_a_slow_first_step_is_reported(jobs):
    source = """
        @elastic.run
        def train(state):
            time.sleep(1.5 * (state.n == 30))
            while state.n < 40:
                if once("exited", state.n == 30 and hvd.rank() == 1):
                    sys.exit(0)
                hvd.barrier()
                state.n += 1
                time.sleep(0.02)
                state.step_done()
            time.sleep(0.2 * hvd.rank())
            sys.exit(0)

        train(elastic.ObjectState(n=0))
    """
    flags = ["--min-np=2", "--preload=torch", "-H", "127.0.0.1:1,127.0.0.2:1"]
    job = jobs.launch(2, TORCH + source, *flags, "--heartbeat-timeout=1000").succeed()
    assert job.stderr.count("exited with status 0 before training had finished") == 1
    assert re.search(r"the first step took \S+ s.* so training paused for", job.stderr)


def test_what_a_script_sets_by_rank_stays_and_a_rank_that_is_behind_follows_the_draws(jobs):
    source = """
        torch.manual_seed(0)
        model = torch.nn.BatchNorm1d(2)
        state = elastic.TorchState(model, n=0)
        model.eval()
        model.pid = model.reset_by = os.getpid()
        state.register_reset_callbacks([lambda: setattr(model, "reset_by", -os.getpid())])

        @elastic.run
        def train(state):
            assert not model.training
            assert model.pid == os.getpid()
            print("reset by", model.reset_by == -os.getpid())
            while state.n < 8:
                print("draws", state.n, torch.rand(1).item())
                model.running_mean += hvd.rank()
                hvd.barrier()
                if once("behind", state.n == 4 and hvd.rank() == 1):
                    hvd.allreduce(torch.ones(1), name="only the fault ends this")
                time.sleep(0.05)
                state.n += 1
                if once("killed", state.n == 5 and hvd.rank() == 2):
                    while not (os.path.exists("behind") and os.path.exists("ahead")):
                        time.sleep(0.01)
                    os.kill(os.getpid(), signal.SIGKILL)
                once("ahead", state.n == 5 and hvd.rank() == 0)
                state.step_done()

        train(state)
    """
    job = jobs.launch(3, TORCH + source, "--min-np=3", "--preload=torch").succeed()
    assert "from the survivors' step 5" in job.stderr
    assert job.stdout.count("reset by True") == 2
    assert len(set(re.findall(r"draws .*", job.stdout))) == 8


def test_a_value_of_rank_zeros_that_is_too_large_for_a_bookmark_is_not_lost(jobs):
    source = """
        @elastic.run
        def train(state):
            while state.n < 8:
                if state.n == 3 and hvd.rank() == 0:
                    state.best = torch.ones(5 << 20)
                if once("killed", state.n == 6 and hvd.rank() == 2):
                    os.kill(os.getpid(), signal.SIGKILL)
                hvd.barrier()
                time.sleep(0.1)  # Quick steps would not each get a bookmark.
                state.n += 1
                state.step_done()
            assert hvd.rank() or state.best is not None

        train(elastic.TorchState(n=0, best=None))
    """
    job = jobs.launch(3, TORCH + source, "--min-np=3", "--preload=torch").succeed()
    assert "since the state has over 16 MiB" in job.stderr
    assert "AssertionError" not in job.stderr
