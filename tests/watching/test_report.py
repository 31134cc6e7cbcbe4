"""The event log's format, and the page that is made of it."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.launcher.watch import event_log
from shoal.launcher.watch.history import History
from shoal.launcher.watch.report import render

STORED = Path(__file__).with_name("events_v1.jsonl")
ROWS = (
    "return [...document.querySelectorAll('tr')].map(row => [...row.cells].map(c => c.innerText))"
)


def test_format_version_1_gives_this_page(jobs, browser):
    jobs.start("shoal", "report", STORED).succeed()
    browser.get((jobs.folder / "report.html").as_uri())
    text = browser.execute_script("return document.body.innerText")
    assert "<script>alert(1)</script>.py" in text
    assert "Goodput\n80.0%" in text
    rows = browser.execute_script(ROWS)
    assert rows[1] == [
        "50.0 s",
        "<b>b: silent for 5 s",
        "1",
        "5.0 s",
        "1,000 ms",
        "3.0 s",
        "15.0 s",
    ]
    assert rows[2] == ["80.0 s", "a resize", "2", "", "500 ms", "500 ms", ""]
    assert rows[4] == ["0", "a", "15.0 s", "15.0 s", "", "300", "50%", "1 MiB"]
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return document.querySelectorAll('polyline').length") == 2


def test_a_torn_log_is_read_and_added_to_but_other_files_are_left_alone(tmp_path):
    path = tmp_path / "log"
    path.write_bytes(STORED.read_bytes().replace(b"\n", b"\r\n")[:-9])
    event_log.EventLog(path, ["again"])
    events, unread = event_log.read(path)
    assert (len(events), unread, History(events).command) == (9, 1, ["again"])
    path.write_text(json.dumps({"event": "start", "time": 0, "format_version": 2}))
    with pytest.raises(ValueError, match="has format version 2"):
        event_log.read(path)
    path.write_text('{"lr": 1}')
    for use in (event_log.read, lambda path: event_log.EventLog(path, [])):
        with pytest.raises(ValueError, match="is not an event log"):
            use(path)
    assert path.read_text() == '{"lr": 1}'


@given(st.lists(st.tuples(st.integers(0, 8), st.floats(0, 1e5))))
def test_any_order_of_events_gives_a_page_and_a_goodput_in_range(choices):
    kinds, _ = event_log.read(STORED)
    events = [kinds[0]]
    for index, gap in choices:
        events.append(event := kinds[index].__copy__())
        event.time = events[-2].time + gap
    history = History(events)
    assert history.goodput is None or -1e-9 <= history.goodput <= 1
    assert "<b>" not in render(history)


def test_a_fault_that_is_reported_after_its_recovery_belongs_to_it():
    history = History(
        [
            event_log.Start(0, 1),
            event_log.Generation(0, 1, 2, 1),
            event_log.Generation(10.5, 2, 1, 1),
            event_log.Recovery(11, "fault", 1, 0.5, 0.25, 0.25, 0),
            event_log.Fault(12, "a", "killed", silence=2),
            event_log.End(100, 0, ""),
        ]
    )
    assert [(p.start, p.end, p.causes) for p in history.pauses] == [(10, 11, ["a: killed"])]
    assert history.goodput == 0.99
