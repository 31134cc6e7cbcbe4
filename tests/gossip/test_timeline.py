import collections
import json

from support.jobs import wait_until


def spans(path):
    """Each row's activities. All that begin must end, on the same thread and no earlier."""
    events = json.loads(path.read_text().rstrip(",\n") + "]")
    rows = {e["pid"]: e["args"]["name"] for e in events if e.get("name") == "process_name"}
    stacks, found = collections.defaultdict(list), collections.defaultdict(set)
    for event in events:
        if event["ph"] == "B":
            stacks[event["pid"], event["tid"]].append(event)
        elif event["ph"] == "E":
            begin = stacks[event["pid"], event["tid"]].pop()
            assert begin["ts"] <= event["ts"]
            found[rows[event["pid"]]].add(begin["name"])
    assert not any(stacks.values())
    return found


def test_each_rank_writes_a_trace_that_can_be_read_while_it_runs(jobs):
    source = """
        import torch, shoal.torch as bf
        bf.init()
        x = torch.ones(3)
        bf.neighbor_allreduce(x, name='say "hi"\\n')
        bf.wait(bf.allreduce_nonblocking(x))
        bf.win_create(x, "window")
        bf.win_accumulate(x, "window")
        bf.win_put(x, "window")
        bf.win_update("window")
        model = torch.nn.Sequential(torch.nn.Linear(3, 1))
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = bf.DistributedAdaptWithCombineOptimizer(sgd, model)
        model(x).backward()
        optimizer.step()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        with bf.timeline_context("mine", "LAST"):
            pass
        signal.pause()
    """
    job = jobs.launch(2, source, "--timeline-filename", "traces/rank")
    path = jobs.folder / "traces/rank1.json"
    wait_until(
        lambda: path.exists() and '"ph": "E"' in path.read_text().partition("LAST")[2], "the trace"
    )
    job.kill()
    job.wait_until_gone()
    found = spans(path)
    assert {"ENQUEUE_NEIGHBOR_ALLREDUCE", "MPI_NEIGHBOR_ALLREDUCE"} < found[
        'neighbor.allreduce.say "hi"\n'
    ]
    assert any(
        "PROC_ALLREDUCE" in found[row] for row in found if row.startswith("allreduce.noname.")
    )
    assert {"WIN_CREATE", "WIN_PUT", "MPI_WIN_ACCUMULATE", "WIN_SYNC_COMPUTE_AVERAGE"} < found[
        "window"
    ]
    assert found["0.weight"] == {"FORWARD", "GRADIENT COMPT."}
    assert '"tid": 2' in path.read_text()


def test_without_a_timeline_activities_say_so_once(jobs):
    source = "sh.init(); print(sh.timeline_start_activity('x', 'A'), sh.timeline_end_activity('x'))"
    job = jobs.start("python", jobs.script(source)).succeed()
    assert (job.stdout, job.stderr.count("no timeline")) == ("False False\n", 1)
