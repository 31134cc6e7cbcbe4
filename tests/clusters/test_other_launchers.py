"""One script under torchrun, mpirun and srun."""

import os
import re
import shutil
import socket
import subprocess

import pytest

from shoal.launcher.hosts import mpirun
from support.jobs import CHECKOUT, wait_until
from support.network import ADDRESSES

FAILING = """
    sh.init()
    for step in range(1000):
        assert (sh.rank(), step) != (1, 3), "on purpose"
        sh.allreduce(np.ones(10**5))
"""


def places(job):
    (line,) = [line for line in job.succeed(120).stdout.splitlines() if "places: " in line]
    return line.partition("places: ")[2].replace(socket.gethostname(), "here")


def torchrun(*flags):
    return ["torchrun", "--no-python", *flags]


def test_torchrun_on_one_machine_with_a_restart_and_torch_distributed(jobs, exercise):
    source = f"""
        import runpy, torch.distributed as dist
        sh.init()
        sh.barrier()
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" or rank == 0
        sh.barrier()
        dist.init_process_group("gloo")
        sh.shutdown()
        runpy.run_path({exercise[1]!r})
        dist.destroy_process_group()
    """
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    command = torchrun(*flags, "python", jobs.script(source))
    job = jobs.start(*command, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert places(job) == "here/0/0 here/0/1"
    job.wait_until_gone()


@pytest.mark.slow
def test_torchrun_on_two_hosts(lab, jobs, exercise):
    agents = []
    for node, (host, ranks) in enumerate([("a", 2), ("b", 1)]):
        flags = ["--nnodes=2", f"--node-rank={node}", f"--nproc-per-node={ranks}"]
        command = torchrun(*flags, f"--master-addr={ADDRESSES['a']}", *exercise)
        agents.append(jobs.start(*lab.on(host, *command)))
    assert places(agents[0]) == "a/0/0 a/0/1 b/1/0"
    agents[1].succeed()
    lab.wait_until_clean()


@pytest.mark.parametrize("has_mpi4py", [True, False])
def test_mpirun_on_one_machine(jobs, exercise, has_mpi4py):
    hide = "import sys; sys.modules['mpi4py'] = None" if not has_mpi4py else ""
    program = f"{hide}\nimport runpy; runpy.run_path({exercise[1]!r})"
    job = jobs.start(*mpirun.local_command(3), exercise[0], "-c", program)
    assert places(job) == "here/0/0 here/0/1 here/0/2"
    job.wait_until_gone()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["", "gloo"])
def test_mpirun_on_two_hosts_with_ranks_dealt_in_turn(head, exercise, engine):
    flags = ["--host", "a:2,b:1", "--map-by", "node", "-x", f"SHOAL_ENGINE={engine}"]
    flags += ["--mca", "btl_tcp_if_include", f"{ADDRESSES['a']}/24"]  # MPI falls for the decoys.
    assert places(head(*mpirun.local_command(3), *flags, *exercise)) == "a/0/0 b/1/0 a/0/1"


def test_launch_with_mpi(head, exercise):
    subnet = f"--network-interface={ADDRESSES['a']}/24"
    job = head("launch", "--mpi", "-H", "a:1,b:2", subnet, *exercise)
    assert places(job) == "a/0/0 b/1/0 b/1/1"


@pytest.mark.parametrize(
    "source",
    [FAILING, "sh.init()\nassert sh.rank(), 'on purpose'\nsignal.pause()"],
    ids=["waiting", "busy"],
)
def test_a_failure_under_mpi_ends_the_job(jobs, source):
    job = jobs.launch(3, source, "--mpi")
    assert job.wait() != 0
    assert "on purpose" in job.stderr
    job.wait_until_gone()


def test_a_stall_is_reported_without_a_coordinator(jobs):
    source = "sh.init()\nsh.allreduce(np.ones(1), name=f'only {sh.rank()}')"
    limit = {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "0.5"}
    job = jobs.start(*mpirun.local_command(2), "python", jobs.script(source), env=limit)
    assert job.wait() != 0
    assert 'for rank 1 in allreduce "only 0"' in job.stderr
    job.wait_until_gone()


@pytest.fixture(scope="module")
def slurm(lab):
    """A controller on the head node, and a and b as its nodes. Returns its variables."""
    if not shutil.which("slurmctld"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's slurm-wlm")
    folder = lab.folder / "slurm"
    folder.mkdir()
    nodes = [f"NodeName={host} NodeAddr={ADDRESSES[host]} CPUs=4 Gres=gpu:4" for host in "ab"]
    settings = f"""
        ClusterName=lab
        SlurmctldHost=head({ADDRESSES["head"]})
        SlurmUser=root
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        GresTypes=gpu
        LaunchParameters=use_interactive_step
        MailProg=/bin/true
        SelectType=select/cons_tres
        SchedulerParameters=batch_sched_delay=0
        SlurmdParameters=config_overrides
        ReturnToService=2
        StateSaveLocation={folder}
        SlurmdSpoolDir={folder}/%n
        SlurmctldPidFile={folder}/controller.pid
        SlurmdPidFile={folder}/%n.pid
        PartitionName=all Nodes=ALL Default=YES
    """
    (folder / "slurm.conf").write_text("\n".join([*nodes, *map(str.strip, settings.splitlines())]))
    # The hosts have no control groups to detect, and this plugin asks for none until it is used.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    # Any device file will do for a GPU.
    (folder / "gres.conf").write_text(
        "".join(f"Name=gpu File=/dev/{name}\n" for name in ("null", "zero", "full", "random"))
    )
    variable = f"SLURM_CONF={folder}/slurm.conf"
    servers = [lab.serve("head", "env", variable, "slurmctld", "-D")]
    servers += [lab.serve(host, "env", variable, "slurmd", "-D") for host in "ab"]
    ask = lab.on("head", "env", variable, "sinfo", "--noheader", "--format=%T %D")
    wait_until(
        lambda: subprocess.run(ask, capture_output=True, timeout=60).stdout == b"idle 2\n",
        (lab.folder / "head.log").read_text,
    )
    # The controller keeps a helper process.
    lab.adopt(lab.processes("head"))
    yield {"SLURM_CONF": f"{folder}/slurm.conf"}
    for server in servers:
        server.terminate()
        server.wait(60)


def queue(head, slurm):
    return head("squeue", "--noheader", "--format=%T", env=slurm).succeed().stdout.split()


def test_srun(head, slurm, exercise):
    job = head("srun", "--nodes=2", "--ntasks=3", *exercise, env=slurm)
    assert places(job) == "a/0/0 a/0/1 b/1/0"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("srun --nodes=2 --ntasks=3 launch", "a/0/0 a/0/1 b/1/0"),
        ("srun --nodes=2 launch -np 4", "a/0/0 a/0/1 b/1/0 b/1/1"),
        ("srun --nodelist=b launch -np 2", "b/0/0 b/0/1"),
        ("salloc --nodes=2 launch", "a/0/0 b/1/0"),
    ],
)
def test_launch_takes_its_nodes_from_the_allocation(head, lab, slurm, exercise, command, expected):
    logins = (lab.folder / "b.log").read_text().count("Accepted")
    assert places(head(*command.split(), *exercise, env=slurm)) == expected
    assert (lab.folder / "b.log").read_text().count("Accepted") == logins


def test_the_shell_of_salloc_has_the_whole_allocation(head, jobs, slurm, exercise):
    line = f"echo $SLURM_STEP_ID; launch {' '.join(exercise)} | cat; exit\n"
    (jobs.folder / "typed").write_text(line)
    with (jobs.folder / "typed").open() as typed:
        job = head("salloc", "--nodes=2", env=slurm | {"SHELL": "/bin/sh"}, stdin=typed)
    assert places(job) == "a/0/0 b/1/0"
    assert job.stdout.split()[0] == str(2**32 - 6)  # Slurm's id for an interactive step.


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("srun -N2 --ntasks-per-node=2 --gpus-per-task=1 launch", ["a/0,1"] * 2 + ["b/0,1"] * 2),
        ("salloc -N2 -n5 --gpus=5 launch", ["a/0,1,2,3"] * 4 + ["b/0"]),
        ("srun -N1 -wb -n2 --gpus-per-task=2 launch -np gpu", ["b/0,1,2,3"] * 4),
        ("salloc -N2 --gpus-per-node=2 launch -np gpu", ["a/0,1"] * 2 + ["b/0,1"] * 2),
    ],
)
def test_every_rank_sees_all_the_jobs_gpus_on_its_node(head, slurm, command, expected):
    show = ["sh", "-c", "echo $(hostname)/$CUDA_VISIBLE_DEVICES"]
    job = head(*command.split(), *show, env=slurm).succeed()
    assert sorted(line.partition(":")[2] for line in job.stdout.splitlines()) == expected


@pytest.mark.slow
def test_a_batch_job_ignores_the_step_that_submitted_it(head, jobs, slurm, exercise):
    script = "--wrap=launch {0}; {0}".format(" ".join(exercise))
    submit = '[ "$SLURM_PROCID" = 0 ] || exit 0; unset SLURM_NTASKS SLURM_NPROCS; sbatch "$@"'
    step = ["srun", "--nodelist=b", "--ntasks=2", "sh", "-c", submit, "sh"]
    head(*step, "--nodes=2", "--output=out", script, env=slurm).succeed()
    wait_until(lambda: not queue(head, slurm), "the job's end")
    assert (jobs.folder / "out").read_text() == "[0]<stdout>:places: a/0/0 b/1/0\nplaces: a/0/0\n"


@pytest.mark.slow
def test_a_script_in_a_batch_job_is_one_rank(head, jobs, slurm, exercise):
    script = f"--wrap={' '.join(exercise)}"
    head("sbatch", "--wait", "--ntasks=3", "--output=batch.out", script, env=slurm).succeed()
    assert (jobs.folder / "batch.out").read_text() == "places: a/0/0\n"


@pytest.mark.slow
def test_the_sbatch_example_saves_when_cancelled_and_then_resumes(head, slurm, training):
    # sbatch --wait would poll too seldom.
    wait = 'id=$("$@"); while squeue -h | grep -q .; do sleep 0.2; done; scontrol show job "$id"'
    submit = ["sh", "-c", wait, "sh", "sbatch", "--parsable", "--nodes=2", "--output=out"]
    submit += [CHECKOUT / "examples/train.sbatch", *training.command()]
    job = head(*submit, env=slurm)
    training.wait_for_steps(job, 2)
    head("scancel", "--name=train.sbatch", env=slurm).succeed()
    assert "JobState=CANCELLED" in job.succeed().stdout
    (training.folder / "stop").touch()
    assert "JobState=COMPLETED" in head(*submit, env=slurm).succeed().stdout
    output = (training.folder / "out").read_text()
    assert (output.count("verified"), "resuming from" in output) == (2, True), output
    assert training.repeated_steps() == 0


@pytest.mark.parametrize(
    ("status", "is_requeued"), [(74, True), (75, True), (0, False), (2, False)]
)
@pytest.mark.slow
def test_the_sbatch_example_requeues_itself_only_after_a_stop(
    head, jobs, slurm, status, is_requeued
):
    # The nodes end with that status, and a coordinator that is stopped says 75 whatever they did.
    node = 'until grep -q listening out; do sleep 0.05; done; exit "$STATUS"'
    (jobs.folder / "launch").write_text(f"#!/bin/sh\n{node}\n")
    (jobs.folder / "launch").chmod(0o755)
    env = slurm | {"PATH": f"{jobs.folder}:{os.environ['PATH']}", "STATUS": str(status)}
    submit = ["sbatch", "--parsable", "--output=out", CHECKOUT / "examples/train.sbatch"]
    id = head(*submit, env=env).succeed().stdout.strip()

    def ended():
        shown = head("scontrol", "show", "job", id, env=slurm).succeed().stdout
        return re.search(r"JobState=(COMPLETED|FAILED|PENDING.*\n.*Restarts=1)", shown) and shown

    shown = wait_until(ended, "the job's end")
    head("scancel", id, env=slurm).wait()
    assert ("Restarts=1" if is_requeued else f"ExitCode={status}:0") in shown
