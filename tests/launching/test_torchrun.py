"""`launch` in place of the word `torchrun`."""

import os
import signal
import socket
import sys

import pytest

from launching.test_restarts import ON_SHOAL, ON_TORCH, Starts
from shoal.launcher.cli import main, torchrun
from shoal.launcher.cli.options.flags import with_command_marked
from shoal.runtime.base.machine import free_port, usable_cores
from support.jobs import wait_until

PRINT_PLACE = """
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME"
    names += " TORCHELASTIC_RUN_ID TORCHELASTIC_MAX_RESTARTS"
    print(*map(os.environ.get, names.split()))
"""


def parse(words, **variables):
    parser = main._launch_parser()
    arguments = parser.parse_args(with_command_marked(parser, words.split()))
    torchrun.adopt(arguments, variables)
    return arguments


@pytest.fixture
def node(jobs):
    """Starts one node of a job that meets on loopback, at `node.port`."""

    def start(script, *flags, **variables):
        flags = [flag.format(port=start.port) for flag in flags]
        return jobs.start("launch", "--network-interface=lo", *flags, script, env=variables)

    start.port = free_port()
    return start


def test_every_flag_of_the_installed_torchrun_is_known():
    from torch.distributed.run import get_args_parser

    theirs, ours = get_args_parser(), main._launch_parser()._option_string_actions
    for flag, action in theirs._option_string_actions.items():
        assert (ours[flag].dest, ours[flag].nargs == 0) == (action.dest, action.nargs == 0)


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        ("--nnodes 2 --node_rank 1 --master_addr a", {}, ("a", 29500, 1, False)),
        ("--nnode=2 --master-addr [fd00::1] --master-port 7", {}, ("fd00::1", 7, 0, True)),
        ("--nnodes 2 --rdzv-endpoint b:8 --master-addr a", {}, ("b", 8, 0, True)),
        ("--nnodes 1:2 --rdzv-backend c10d", {}, ("localhost", 29400, None, True)),
        (
            "--nnodes 2 --rdzv-backend c10d --rdzv-conf is_host=0",
            {},
            ("localhost", 29400, None, False),
        ),
        (
            "--node-rank 0",
            {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "a", "PET_STANDALONE": ""},
            ("a", 29500, 0, True),
        ),
        ("--nnodes 1 --master-addr a --master-port 7", {}, None),
        ("--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint localhost:0", {}, None),
        ("", {"PET_NNODES": "1:4", "PET_STANDALONE": "1"}, None),
        ("-np 2", {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "bad"}, None),
    ],
)
def test_where_the_nodes_meet(words, variables, expected):
    meeting = parse(f"{words} x.py", **variables).meeting
    assert (
        meeting and (meeting.host, meeting.port, meeting.node_rank, meeting.may_host)
    ) == expected


def test_what_the_flags_become():
    fixed = parse("--nnodes 2 --nproc cpu --rdzv-conf timeout=9,read_timeout=1 x.py")
    assert fixed.num_proc == usable_cores()
    assert list(fixed.ignored) == ["read_timeout in --rdzv-conf"]
    assert fixed.variables == {
        "GRACE_PERIOD": "30",
        "RUN_ID": "none",
        "ELASTIC_TIMEOUT": "9.0",
        "MAX_RESTARTS": "0",
        "ATTACH": "0",
    }
    given = {"PET_MAX_RESTARTS": "3", "PET_SHUTDOWN_TIMEOUT": "7", "PET_START_METHOD": "fork"}
    elastic = parse("--nnodes 4 --min-np 2 --rdzv-id a --shutdown-timeout 8 x.py", **given)
    assert elastic.variables == {"GRACE_PERIOD": "8", "RUN_ID": "a", "MAX_RESTARTS": "3"}
    assert list(elastic.ignored) == ["PET_START_METHOD"]
    limits = elastic.meeting.limits
    assert (limits.start_nodes, limits.fewest_nodes, limits.minimum) == (4, 1, 2)


def test_no_abbreviation_of_an_older_flag_has_become_ambiguous():
    arguments = parse("-n 2 --re=3 --event log --ke key --no-a x.py")
    assert (arguments.num_proc, arguments.reset_limit, str(arguments.event_log)) == (2, 3, "log")
    assert (arguments.key_file, list(arguments.ignored)) == ("key", ["--no-autotune"])


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ("--nnodes 3:2", {}, "'3:2' is not N or MIN:MAX"),
        ("--nnodes 2 --node-rank 2", {}, "--node-rank is 2, but --nnodes allows only 0 to 1"),
        ("--nnodes 2 --standalone", {}, "2 nodes cannot meet with --standalone"),
        ("--nnodes 2 --rdzv-endpoint a:b", {}, "--rdzv-endpoint needs a host"),
        ("--nnodes 2 --rdzv-conf timeout=soon", {}, "--rdzv-conf: timeout: 'soon' is not a number"),
        ("--nnodes 2 --state-dir s", {}, "--state-dir needs --rdzv-id or --key-file"),
        ("--rdzv-backend etcd", {}, "invalid choice: 'etcd'"),
        ("-np 2 --nnodes 2", {}, "--num-proc and --nnodes are two ways"),
        ("-np 1 -m --no-python", {}, "--module and --no-python exclude each other"),
        ("-np 1 --tee 4", {}, "'4' is not 0, 1, 2 or 3"),
        ("", {"PET_NPROC_PER_NODE": "0"}, "PET_NPROC_PER_NODE: '0' is not a whole number above"),
        ("", {"PET_STANDALONE": "yes"}, "PET_STANDALONE: 'yes' is not a whole number"),
    ],
)
def test_bad_input_is_named(words, variables, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["launch", *words.split(), "x.py"])
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    with pytest.raises(SystemExit, match="2"):
        main.launch_main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--standalone train", ["other", "train"]),
        ("--standalone ./x.py", ["other", "./x.py"]),
        ("--standalone -m x", ["other", "-m", "x"]),
        ("--standalone --no-python ./x.py", ["./x.py"]),
        ("--run-path --no-python ./x.py", ["other", "./x.py"]),
        (f"--standalone {sys.executable} x.py", [sys.executable, "x.py"]),
        ("--standalone echo", ["echo"]),
        ("-np 1 ./x.py", ["./x.py"]),
        ("-np 1 y.py", [sys.executable, "y.py"]),
    ],
)
def test_what_runs(words, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "x.py"):
        (tmp_path / name).touch(0o755)
    arguments = parse(words)
    _, *command = arguments.command
    before = torchrun.interpreter_for(command[0], arguments, {"PYTHON_EXEC": "other"})
    assert before + command == expected


def test_one_node_with_torchruns_logs(jobs):
    source = """
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print("out", attempt, os.environ["LOCAL_RANK"], os.environ["CUDA_VISIBLE_DEVICES"])
        os.write(2, b"a,")
        os.write(2, b"b %d\\nother\\n" % rank)
        sh.init()
        sys.exit(attempt == "0" and rank == 1)
    """
    flags = "--nproc_per_node=3 --rdzv_id=job --log-dir logs -r 3 -t 0:1,2:1 --max_restarts 1"
    flags += " --local-ranks-filter 0,1 --duplicate-stderr-filters a,,b --virtual-local-rank"
    # Each of srun's tasks runs its own torchrun, on its own node.
    variables = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0"}
    variables |= {"SLURM_STEP_NODELIST": "localhost", "CUDA_VISIBLE_DEVICES": "5, 7"}
    job = jobs.start("launch", *flags.split(), jobs.script(source), env=variables).succeed()
    assert job.stdout == "[0]<stdout>:out 0 0 5\n[0]<stdout>:out 1 0 5\n"
    assert "other" not in job.stderr
    (last,) = jobs.folder.glob("logs/job_*/attempt_1")
    logs = [(last / f"{rank}/stdout.log").read_text() for rank in range(3)]
    assert logs == ["out 1 0 5\n", "out 1 0 7\n", "out 1 0 \n"]
    assert (last / "1/stderr.log").read_text() == "a,b 1\nother\n"
    filtered = (last / "filtered_stderr.log").read_text().splitlines()
    assert sorted(filtered) == [f"[{rank}]:a,b {rank}" for rank in range(3)]


def test_static_nodes_take_their_ranks_from_kubeflows_variables_whoever_comes_first(jobs, node):
    script = jobs.script(PRINT_PLACE)
    shared = {"PET_NNODES": "3", "PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": str(node.port)}
    shared |= {"RANK": "9", "PET_ROLE": "trainer", "SHOAL_STALL_CHECK_TIME_SECONDS": "1"}

    def start(number, ranks):
        return node(script, PET_NODE_RANK=str(number), PET_NPROC_PER_NODE=str(ranks), **shared)

    last, first = start(2, 1), start(0, 1)
    first.wait_for("for a node with --node-rank 1\n")
    middle = start(1, 2)
    assert first.succeed().stdout == "[0]<stdout>:0 4 0 1 0 3 trainer none 0\n"
    assert middle.succeed().lines(2) == ["2 4 1 2 1 3 trainer none 0"]
    assert last.succeed().lines(3) == ["3 4 0 1 2 3 trainer none 0"]
    assert f"whoever can reach port {node.port} can join" in first.stderr


def static_pair(node, script, *flags):
    flags = ["--nnodes=2", "--master-port={port}", *flags]
    return [node(script, *flags, f"--node-rank={number}") for number in range(2)]


def test_a_failure_on_one_node_ends_all_with_its_traceback(jobs, node):
    for each in static_pair(node, jobs.script("assert rank == 0, 'a bug'; signal.pause()")):
        assert each.wait() == 1
        assert "AssertionError: a bug" in each.report


@pytest.mark.parametrize(
    ("victim", "number", "statuses"),
    [(0, signal.SIGINT, [130, 130]), (0, signal.SIGTERM, [75, 1]), (1, signal.SIGTERM, [1, 75])],
)
def test_a_signal_to_one_launcher_gives_every_worker_time_to_save(
    jobs, node, victim, number, statuses
):
    source = """
        def save(*_):
            time.sleep(0.3)
            sys.exit(print("saved"))
        signal.signal(signal.SIGTERM, save)
        signal.signal(signal.SIGINT, save)
        print("ready")
        while True:
            time.sleep(0.1)
    """
    pair = static_pair(node, jobs.script(source))
    for each in pair:
        each.wait_for("ready")
    pair[victim].process.send_signal(number)
    assert [each.wait() for each in pair] == statuses
    assert [each.lines(rank) for rank, each in enumerate(pair)] == [["ready", "saved"]] * 2


C10D = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:{port}", "--rdzv-id=job"]


@pytest.mark.slow
def test_c10d_nodes_come_and_go_between_min_and_max(jobs, node):
    script, starts = jobs.script(ON_TORCH), Starts(jobs.folder)
    flags = [*C10D, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0", "--max-restarts=1"]
    first = node(script, *flags, BACKEND="gloo")
    starts.next(first, 1, restarts=0)
    second = node(script, *flags, "--nproc-per-node=2", BACKEND="gloo")
    os.kill(starts.next(first, 3, restarts=0)[2][0], signal.SIGKILL)
    starts.next(first, 3, restarts=1)
    second.process.terminate()
    starts.next(first, 1, restarts=1)
    assert second.wait() == 75
    starts.finish(first)


def test_a_key_keeps_strangers_out_and_the_coordinating_node_may_come_back(jobs, node):
    script, starts = jobs.script(ON_SHOAL), Starts(jobs.folder)
    (key := jobs.folder / "key").write_text("k" * 32)
    key.chmod(0o600)
    flags = [*C10D, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0", "--key-file=key"]
    first = node(script, *flags)
    starts.next(first, 1, restarts=0)
    second = node(script, *flags)
    starts.next(first, 2, restarts=0)
    strangers = [flags[:-1], [*flags, "--rdzv-id=other"]]
    for stranger in [node(script, *each, "--elastic-timeout=1") for each in strangers]:
        assert stranger.wait() == 1
        assert "check its address and the key file or --rdzv-id" in stranger.report
    first.process.terminate()
    assert first.wait() == 75
    assert "can join" not in first.stderr
    third = node(script, *flags)
    third.wait_for("all workers start again, as 2 ranks")
    starts.finish(second, third)


def test_a_new_coordinator_may_begin_alone_before_it_hears_of_the_old_nodes(jobs, node):
    starts = Starts(jobs.folder)
    hold = '    if os.path.exists("hold"): print("held", flush=True), signal.pause()'
    script = jobs.script(hold + ON_SHOAL)
    flags = [*C10D, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0"]
    first = node(script, *flags)
    starts.next(first, 1, restarts=0)
    second = node(script, *flags)
    daemon = starts.next(first, 2, restarts=0)[1][1]
    (jobs.folder / "hold").touch()  # So the last generation stays the one with both nodes.
    first.process.terminate()
    assert first.wait() == 75
    second.wait_for("held")
    os.kill(daemon, signal.SIGSTOP)
    third = node(script, *flags)
    third.wait_for("held")
    (jobs.folder / "hold").unlink()
    os.kill(daemon, signal.SIGCONT)
    starts.next(third, 2, restarts=0)
    starts.finish(second, third)


def test_a_taken_port_is_an_error_on_node_0(jobs, node):
    with socket.create_server(("127.0.0.1", node.port)):
        job = node(jobs.script(""), "--nnodes=2", "--master-port={port}")
        assert job.wait() == 1
    assert f"cannot listen on port {node.port}: Address already in use" in job.report


def test_with_min_np_the_survivors_keep_their_processes_and_the_job_resumes(jobs, node):
    source = """
        from shoal._elastic.loop import run
        from shoal._elastic.object_state import ObjectState
        sh.init()
        @run
        def train(state):
            print("size", sh.size(), "of", os.getpid(), "resumed", state.steps > 0)
            while not sh.broadcast_object(os.path.exists("finish")):
                state.steps += 1
                state.commit()
                time.sleep(0.02)
        train(ObjectState(steps=0))
    """
    script, flags = jobs.script(source), ["--min-np=1", "--rdzv-id=job", "--state-dir=state"]
    first, second = static_pair(node, script, *flags)
    first.wait_for("size 2")
    wait_until(lambda: list(jobs.folder.glob("state/commit-*")), "a snapshot")
    second.process.terminate()
    first.wait_for(f"size 1 of {first.worker(0).pid}")
    first.process.terminate()
    assert (first.wait(), second.wait()) == (75, 75)
    (jobs.folder / "finish").touch()
    for each in static_pair(node, script, *flags):
        assert "resumed True" in each.succeed().stdout


@pytest.mark.slow
def test_a_gloo_script_runs_across_hosts_as_a_skypilot_task_starts_it(jobs, lab):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.tensor(rank + 1))
        print(total.item(), os.environ["LOCAL_WORLD_SIZE"])
    """
    flags = ["--nnodes=2", "--master_addr=head", "--master_port=8008", "--nproc_per_node=auto"]
    script, cores = jobs.script(source), ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    pair = [
        jobs.start(*lab.on(host, *cores, "launch", *flags, f"--node_rank={number}", script))
        for number, host in enumerate(["head", "a"])
    ]
    assert [each.succeed().lines(rank) for rank, each in enumerate(pair)] == [["3 1"]] * 2
    lab.wait_until_clean()
