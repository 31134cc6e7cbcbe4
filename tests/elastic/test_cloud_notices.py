"""Each cloud's notices, from a mock of its metadata service on loopback."""

import asyncio
import collections
import email.utils
import http.server
import json
import threading
import time

import pytest

from shoal.runtime.base.settings import Settings
from shoal.runtime.daemon import preemption

AWS_SPOT = "/latest/meta-data/spot/instance-action"
AWS_EVENTS = "/latest/meta-data/events/maintenance/scheduled"
GCP_SPOT = "/computeMetadata/v1/instance/preempted"
GCP_EVENT = "/computeMetadata/v1/instance/maintenance-event"
AZURE_EVENTS = "/metadata/scheduledevents"
POLLED = {"aws": [AWS_SPOT, AWS_EVENTS], "gcp": [GCP_SPOT, GCP_EVENT], "azure": [AZURE_EVENTS]}
DAY = 86400


def date(ahead):
    return "" if ahead is None else email.utils.formatdate(time.time() + ahead, usegmt=True)


def aws(code, ahead, state="active"):
    # Its dates have no weekday.
    return lambda: json.dumps([{"Code": code, "State": state, "NotBefore": date(ahead)[5:]}])


def azure(kind, ahead, machine="ours", id="1"):
    event = {"EventId": id, "EventType": kind, "Resources": [machine]}
    return lambda: json.dumps({"Events": [event | {"NotBefore": date(ahead)}]})


CALM = {AWS_EVENTS: "[]", GCP_SPOT: "FALSE", GCP_EVENT: "NONE", AZURE_EVENTS: '{"Events": []}'}
CALM["/metadata/instance/compute/name"] = "ours"
PREEMPTED = {AWS_SPOT: '{"action": "stop"}', GCP_SPOT: "TRUE", AZURE_EVENTS: azure("Preempt", 30)}


class Cloud(http.server.BaseHTTPRequestHandler):
    """All three services. An answer is a text, or a function that gives one."""

    def do_PUT(self):
        assert self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.reply(200, self.server.token)

    def do_GET(self):
        path = self.path.partition("?")[0]
        header, value = {
            "latest": ("X-aws-ec2-metadata-token", self.server.token),
            "computeMetadata": ("Metadata-Flavor", "Google"),
            "metadata": ("Metadata", "true"),
        }[path.split("/")[1]]
        answer = self.server.answers.get(path)
        self.server.requests[path] += 1
        if self.headers[header] != value:
            self.reply(401, "")
        elif answer is None:
            self.reply(404, "not found")
        elif text := answer() if callable(answer) else answer:
            self.reply(200, text)

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.answers, server.requests, server.token = dict(CALM), collections.Counter(), "first"
        server.url, server.is_over = f"http://127.0.0.1:{server.server_port}", threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.is_over.set()
        server.shutdown()


@pytest.fixture
def watch(cloud, monkeypatch):
    """Gives answers in turn. Returns the notice, which only the last may bring, and warnings."""
    monkeypatch.setattr(preemption, "_POLL_SECONDS", 0.01)
    monkeypatch.setenv("http_proxy", f"{cloud.url}/proxy")
    monkeypatch.setenv("no_proxy", "")

    async def scenario(name, stages):
        notices, warnings = asyncio.Queue(), []
        settings = Settings(preemption_notice=name, preemption_endpoint=cloud.url)
        cloud.answers |= stages[0]
        preemption.watch(settings, notices.put_nowait, warnings.append)
        for answers in stages[1:]:
            cloud.requests.clear()
            while min(cloud.requests[path] for path in POLLED[name]) < 3:
                await asyncio.sleep(0.01)
                assert notices.empty()
            cloud.answers |= answers
        return await notices.get(), [warning.text for warning in warnings]

    return lambda name, *stages: asyncio.run(asyncio.wait_for(scenario(name, stages), 30))


@pytest.mark.parametrize("name", POLLED)
def test_each_clouds_notice_is_read_past_any_proxy(watch, name):
    assert watch(name, CALM, PREEMPTED) == (f"a preemption notice from {name}", [])


def test_an_expired_token_is_renewed(cloud, watch):
    def expire():
        cloud.token = "second"
        return "[]"

    heard = watch("aws", CALM, {AWS_EVENTS: expire}, PREEMPTED)
    assert heard == ("a preemption notice from aws", [])


@pytest.mark.parametrize(
    ("name", "harmless", "due", "expected"),
    [
        (
            "aws",
            [aws("instance-stop", 7 * DAY), aws("system-reboot", -60, "canceled")],
            aws("instance-stop", 100),
            "instance-stop",
        ),
        (
            "gcp",
            ["MIGRATE_ON_HOST_MAINTENANCE"],
            "TERMINATE_ON_HOST_MAINTENANCE",
            "host maintenance",
        ),
        (
            "azure",
            [azure("Freeze", 10), azure("Preempt", 30, "other"), azure("Terminate", 900)],
            azure("Terminate", 100),
            "Terminate",
        ),
        ("azure", [azure("Redeploy", 7 * DAY)], azure("Redeploy", 100), "Redeploy"),
        # The reboot that this machine has come back from, and then one that gives no warning.
        ("azure", [azure("Reboot", None)], azure("Reboot", None, id="2"), "Reboot"),
    ],
)
def test_maintenance_counts_once_it_is_near_and_takes_the_machine(
    watch, name, harmless, due, expected
):
    stages = [{POLLED[name][-1]: answer} for answer in [*harmless, due]]
    assert watch(name, *stages) == (f"a notice of {expected} from {name}", [])


@pytest.mark.parametrize("name", ["aws", "azure"])
def test_a_stuck_request_is_given_up_within_the_notice(cloud, watch, name):
    def hang():
        cloud.answers |= PREEMPTED
        cloud.is_over.wait()

    notice, (warning, *_) = watch(name, CALM, {POLLED[name][0]: hang})
    assert notice == f"a preemption notice from {name}"
    assert "timed out; still trying" in warning


@pytest.mark.parametrize("name", POLLED)
@pytest.mark.parametrize("nonsense", ["<html>", '{"Events": [null]}', "[" * 100_000], ids=len)
def test_a_senseless_answer_is_reported_once_and_the_watch_goes_on(cloud, watch, name, nonsense):
    notice, (warning,) = watch(name, {POLLED[name][0]: nonsense}, PREEMPTED)
    assert notice == f"a preemption notice from {name}"
    assert f"cannot read preemption notices at {cloud.url}" in warning
    assert len(warning) < 500


def test_a_failure_to_read_maintenance_does_not_hide_a_preemption(watch):
    notice, (warning,) = watch("gcp", {GCP_EVENT: None}, PREEMPTED)
    assert notice == "a preemption notice from gcp"
    assert "cannot read maintenance notices" in warning


def test_a_notice_for_the_only_node_suspends_the_job(training, cloud):
    flags = "-np 2 --state-dir state --preemption-notice aws --commit-interval 1000"
    job = training.launch(flags, env={"SHOAL_PREEMPTION_ENDPOINT": cloud.url})
    training.wait_for_steps(job, 2)
    cloud.answers |= PREEMPTED
    assert job.wait() == 75
    assert "draining after a preemption notice from aws" in job.stderr
    training.finish(training.launch("-np 1 --state-dir state"), size=1)
    assert training.repeated_steps() == 0
