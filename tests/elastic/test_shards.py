"""Sharded state and torch.distributed, through faults, resizes and restarts."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
from hypothesis import given
from hypothesis import strategies as st

from shoal._elastic.parts import choose_replica_holders
from shoal.runtime.base.ranks import RankTable
from shoal.torch.elastic._meshes import is_torch_known
from support.ranks import logical_nodes

FLAGS = "--min-np 1 --commit-interval 0 --heartbeat-timeout 20 --blacklist-cooldown-range 900 900"


def resize(jobs, job, size):
    jobs.start("shoal", "resize", str(size), "--job", str(job.process.pid)).succeed()


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), min_size=2, max_size=6))
def test_every_shard_has_a_copy_elsewhere_and_outlasts_the_nodes_that_leave(layout):
    table, are_leaving = RankTable.filling([n for n, _ in layout]), [each for _, each in layout]
    for rank, replica_holders in enumerate(choose_replica_holders(table.nodes, are_leaving)):
        holders = {table.node_of(each) for each in {rank, *replica_holders}}
        assert len(holders) == 1 + len(replica_holders) >= 2
        assert len(holders) == len(layout) or not all(are_leaving[node] for node in holders)


def test_a_sharded_optimizer_outlives_a_node_and_a_resize_to_one(training, jobs):
    hosts = f"-np 5 -H {logical_nodes([1, 1, 1, 2])} {FLAGS}"
    job = training.launch(hosts, kind="ShardedOptimizer", width=3001)
    training.wait_for_steps(job, 5, count=12)
    os.kill(training.member(job, 4)[1], signal.SIGKILL)
    training.wait_for_steps(job, 3, count=12)
    repeated = training.repeated_steps()
    resize(jobs, job, 1)
    training.wait_for_steps(job, 1)
    resize(jobs, job, 2)
    training.wait_for_steps(job, 2)
    assert training.repeated_steps() == repeated
    training.finish(job, size=2)


def test_a_second_fault_while_shards_are_dealt_out_is_survived(training):
    dies_in_restore = (
        "if (state.steps, hvd.rank()) == (1, 2): "
        "model.register_load_state_dict_pre_hook(lambda *_: os.kill(os.getpid(), 9))"
    )
    job = training.launch(f"-np 4 {FLAGS}", kind="ShardedOptimizer", hook=dies_in_restore)
    training.wait_for_steps(job, 4, count=12)
    training.kill(job, 3)
    job.wait_for("after a fault")
    training.wait_for_steps(job, 4, count=12)
    training.finish(job, size=4)
    assert job.stderr.count("killed by SIGKILL") == 2


@pytest.mark.slow
def test_shards_come_from_the_snapshot_when_a_node_goes_with_its_replica_holder(training):
    folder = training.folder / "state"
    flags = f"-H {logical_nodes([1, 1, 1])} {FLAGS} --state-dir {folder}"
    job = training.launch(flags, kind="ShardedOptimizer")
    training.wait_for_steps(job, 3, count=12)
    job.process.terminate()
    assert job.wait() == 75
    newest = max(folder.iterdir())
    assert json.loads((newest / "manifest.json").read_text())["parts"] == 3
    shards = safetensors.torch.load_file(newest / "shards-00001.safetensors")
    assert shards["optimizer.state.0.exp_avg@12"].shape == (12,)
    last = training.steps()[-1][0]

    job = training.launch(flags.replace(":1,", ":2,", 1), kind="ShardedOptimizer")
    training.wait_for_steps(job, 4)
    assert training.entries(job)[0][-1] == last
    daemons = [training.member(job, rank)[1] for rank in (2, 3)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for daemon in daemons:
            os.kill(daemon, number)
    training.wait_for_steps(job, 2)
    assert job.stderr.count("resuming from the snapshot") == 2
    training.finish(job, size=2)

    older, newest = sorted(folder.iterdir())[-2:]
    damaged = bytearray((newest / "shards-00001.safetensors").read_bytes())
    (newest / "shards-00001.safetensors").write_bytes(damaged[:-1] + bytes([damaged[-1] ^ 1]))
    job = training.launch(f"-np 2 --max-np 2 {flags}", kind="ShardedOptimizer")
    training.finish(job, size=2)
    assert "shards-00001.safetensors is corrupt" in job.stderr
    assert f"resuming from the snapshot {older}" in job.stderr


@pytest.mark.slow
def test_lost_shards_end_the_job_with_the_reason(training):
    job = training.launch(f"-H {logical_nodes([1, 1, 1])} {FLAGS}", kind="ShardedOptimizer")
    training.wait_for_steps(job, 3, count=5)
    daemons = [training.member(job, rank)[1] for rank in (1, 2)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for daemon in daemons:
            os.kill(daemon, number)
    assert job.wait() == 1
    assert "some of the state's shards are lost" in job.report
    job.wait_until_gone()


def test_distributed_data_parallel_keeps_its_processes(training, jobs):
    job = training.launch(f"-np 2 {FLAGS}", kind="DDP", width=300)
    training.wait_for_steps(job, 2, count=12)
    spared = training.member(job, 1)[0]
    training.kill(job, 0)
    job.wait_for("after a fault")
    resize(jobs, job, 3)
    training.wait_for_steps(job, 3, count=12)
    assert training.member(job, 0)[0] == spared
    assert "starts again" not in job.stderr
    training.finish(job, size=3)


def test_a_communication_hook_gets_the_new_default_group(training, jobs):
    job = training.launch(f"-np 2 {FLAGS}", kind="hooked DDP")
    training.wait_for_steps(job, 2)
    spared = training.member(job, 1)[0]
    training.kill(job, 0)
    job.wait_for("after a fault")
    resize(jobs, job, 3)
    training.wait_for_steps(job, 3)
    assert training.member(job, 0)[0] == spared
    training.finish(job, size=3)
    assert "hook of rank 0 has a group of 3" in job.stdout


@pytest.mark.slow
def test_fully_sharded_data_parallel_is_sharded_anew(training, jobs):
    job = training.launch(f"-H {logical_nodes([2, 1])} {FLAGS}", kind="FSDP", width=7)
    training.wait_for_steps(job, 3)
    resize(jobs, job, 2)
    training.wait_for_steps(job, 2, count=12)
    resize(jobs, job, 3)
    training.wait_for_steps(job, 3, count=12)
    assert training.repeated_steps() == 0
    os.kill(training.member(job, 2)[1], signal.SIGKILL)
    training.wait_for_steps(job, 2)
    assert training.entries(job)[-1][-1] > 12
    assert ("starts again" not in job.stderr) == is_torch_known()
    training.finish(job, size=2)


def test_format_version_2_still_opens(jobs):
    here = Path(__file__).parent
    shutil.copytree(here / "snapshot_v2", jobs.folder / "state")
    job = jobs.start("launch", "-np", "1", "--state-dir", "state", here / "stored_script.py")
    assert job.succeed().lines(0) == ["[0.0, 2.0, 8.0, 18.0, 32.0] {-1.707} [0.0, 1.0, 2.0]"]


def test_pickles_that_name_shoals_modules_still_open(jobs):
    here = Path(__file__).parent
    shutil.copytree(here / "snapshot_objects", jobs.folder / "state")
    job = jobs.start("launch", "-np", "1", "--state-dir", "state", here / "stored_objects.py")
    assert job.succeed().lines(0) == ["whole", "whole"]
