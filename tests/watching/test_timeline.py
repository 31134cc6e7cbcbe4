import collections
import json
import tempfile
from pathlib import Path

import pytest
import torch

import shoal.torch as hvd
from shoal._collectives.team import Team
from support.jobs import wait_until
from support.ranks import logical_nodes, on_ranks


def spans(path):
    """Each row's activities. All that begin must end, on the same thread and no earlier."""
    events = json.loads(path.read_text().rstrip(",]\n") + "]")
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
        for switch in (optimizer.turn_off_timeline, optimizer.turn_on_timeline):
            switch()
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
    assert path.read_text().count('"FORWARD"') == 2 * 2  # Parameters, and traced passes.
    assert '"tid": 2' in path.read_text()


def test_a_barrier_puts_every_ranks_finished_operations_into_its_file(jobs):
    source = """
        sh.init()
        for turn in range(20):
            unclaimed = sh.allreduce_async(np.ones(1))
            sh.allreduce(np.ones(1))
            sh.barrier()
            texts = [open(f"rank{each}.json").read() for each in range(2)]
            assert [text.count("PROC_ALLREDUCE") for text in texts] == [2 * turn + 2] * 2
            sh.barrier()
    """
    jobs.launch(2, source, "--timeline-filename", "rank").succeed()


@pytest.mark.parametrize(
    ("prefix", "cause"), [("file/rank", "Not a directory"), ("full", "No space left on device")]
)
def test_a_timeline_that_cannot_be_written_takes_one_line_and_the_job_goes_on(jobs, prefix, cause):
    (jobs.folder / "file").touch()
    (jobs.folder / "full0.json").symlink_to("/dev/full")
    source = f"""
        os.environ["BLUEFOG_TIMELINE"] = {prefix!r}
        sh.init()
        for _ in range(3):
            print(sh.allreduce(np.ones(1)))
            sh.barrier()
    """
    job = jobs.start("python", jobs.script(source)).succeed()
    (line,) = job.stderr.splitlines()
    assert line.startswith(f"shoal: cannot write the timeline {prefix}0.json")
    assert (cause in line, job.stdout) == (True, "[1.]\n" * 3)


def test_without_a_timeline_activities_say_so_once(jobs):
    source = "sh.init(); print(sh.timeline_start_activity('x', 'A'), sh.timeline_end_activity('x'))"
    job = jobs.start("python", jobs.script(source)).succeed()
    assert (job.stdout, job.stderr.count("no timeline")) == ("False False\n", 1)


@on_ranks(2)
def test_horovods_timeline_can_be_started_twice_and_is_json_once_stopped():
    with tempfile.TemporaryDirectory() as folder:
        model = torch.nn.Linear(2, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        for name in ("first", "second"):
            hvd.start_timeline(f"{folder}/{name}.json", mark_cycles=True)
        model(torch.ones(2)).backward()
        Team([0, 1], "both have submitted").barrier()  # It leaves the queue alone.
        optimizer.step()
        for _ in range(3000):  # More events than the ring holds.
            hvd.allreduce(torch.ones(1), name="many")
        pending = hvd.allreduce_async(torch.ones(1))
        hvd.stop_timeline()
        hvd.synchronize(pending)
        traces = {path.stem: json.loads(path.read_text()) for path in Path(folder).iterdir()}
    assert traces.keys() == (set() if hvd.rank() else {"first", "second"})
    if traces:
        names = collections.Counter(event.get("name") for event in traces["second"])
        assert (
            names["NEGOTIATE_ALLREDUCE"] == names["ALLREDUCE"] == 3003
        )  # With the roll of gradients.
        assert {"CYCLE_START", "FUSION_OF_2", "FORWARD", "GRADIENT COMPT."} < names.keys()
        assert "start_time_since_epoch_in_micros" in traces["second"][0]["args"]


# The trace engine of Chromium's developer tools. It gives each process's name and its spans.
IMPORT = """
const Trace = await import("devtools://devtools/bundled/models/trace/trace.js");
const model = Trace.TraceModel.Model.createWithAllHandlers();
await model.parse(JSON.parse(arguments[0]).traceEvents, {});
const {Meta, Renderer} = model.parsedTrace().data;
const spans = thread => thread.entries.map(e => [thread.name, e.name, e.ts, e.ts + e.dur]);
return [...Renderer.processes].map(
    ([pid, p]) => [Meta.processNames.get(pid).args.name, [...p.threads.values()].flatMap(spans)]
);
"""
ODD_NAME = 'a "b"\n</script>\\'


def test_merged_traces_share_a_clock_and_load_in_chromium(jobs, browser):
    source = f"""
        import threading
        if rank:
            true_time = time.time_ns
            time.time_ns = lambda: true_time() + 3600 * 10**9
        sh.init()
        for handle in [sh.allreduce_async(np.ones(1)) for _ in range(3)]:
            sh.wait(handle)
        time.sleep(0.3 * rank)
        sh.allreduce(np.ones(1), name={ODD_NAME!r})
        threading.Thread(target=sh.timeline_start_activity, args=["mine", "UNFINISHED"]).start()
        signal.pause()
    """
    job = jobs.launch(2, source, "-H", logical_nodes([1, 1]), "--timeline-filename", "rank")
    paths = [jobs.folder / f"rank{rank}.json" for rank in (0, 1)]
    wait_until(
        lambda: all(p.exists() and "UNFINISHED" in p.read_text() for p in paths), "the traces"
    )
    job.kill()
    job.wait_until_gone()
    paths[1].write_text(paths[1].read_text() + '{"ph": "B", "na')
    jobs.start("shoal", "timeline", "merge", "rank").succeed()
    browser.get("devtools://devtools/bundled/trace_app.html")
    processes = browser.execute_script(IMPORT, (jobs.folder / "timeline.json").read_text())
    assert [name.split()[:2] for name, _ in processes] == [["rank", "0"], ["rank", "1"]]
    waits = []
    for _, found in processes:
        assert ["mine", "UNFINISHED"] in [span[:2] for span in found]
        assert sum(span[:2] == ["allreduce.noname", "ALLREDUCE"] for span in found) == 3
        waits += [s[2:] for s in found if s[:2] == [f"allreduce.{ODD_NAME}", "ENQUEUE_ALLREDUCE"]]
    (early_start, early_end), (late_start, _) = waits
    assert early_start < late_start < early_end + 100_000
    refused = jobs.start("shoal", "timeline", "merge", "timeline.json", "-o", "again.json")
    assert (refused.wait(), "is not a timeline" in refused.stderr) == (2, True)


@pytest.mark.parametrize("name", ["trace", "trace0.json"])
def test_a_script_that_starts_again_keeps_its_earlier_traces(jobs, name):
    source = """
        sh.init()
        with sh.timeline_context("runs", f"RUN_{len(sys.argv)}"):
            pass
        sh.stop_timeline()
        sh.shutdown()
        if len(sys.argv) < 3:
            os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
        """
    jobs.launch(1, source, "--timeline-filename", name).succeed()
    runs = [run for path in jobs.folder.glob("trace0*.json") for run in spans(path)["runs"]]
    assert sorted(runs) == ["RUN_1", "RUN_2", "RUN_3"]
