"""Each cloud's notices, from a mock of its metadata service on loopback."""

import asyncio
import http.server
import json
import threading

import pytest

from shoal.runtime.control.settings import Settings
from shoal.runtime.daemon import preemption


class Cloud(http.server.BaseHTTPRequestHandler):
    """All three metadata services. The first AWS token has expired."""

    def do_PUT(self):
        assert self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self.server.tokens += 1
        self.reply(200, f"token {self.server.tokens}")

    def do_GET(self):
        is_due, path = self.server.is_due, self.path.partition("?")[0]
        self.server.requests += 1
        if path == "/latest/meta-data/spot/instance-action":
            is_valid = self.headers["X-aws-ec2-metadata-token"] not in (None, "token 1")
            self.reply((200 if is_due else 404) if is_valid else 401, '{"action": "terminate"}')
        elif self.headers["Metadata-Flavor"] == "Google" and path.endswith("/instance/preempted"):
            self.reply(200, "TRUE" if is_due else "FALSE")
        elif self.headers["Metadata"] == "true" and path == "/metadata/scheduledevents":
            events = [("Preempt", "other"), ("Freeze", "ours"), *[("Preempt", "ours")] * is_due]
            listed = [{"EventType": kind, "Resources": [name]} for kind, name in events]
            self.reply(200, json.dumps({"Events": listed}))
        elif self.headers["Metadata"] == "true" and path == "/metadata/instance/compute/name":
            self.reply(200, "ours")
        else:
            self.reply(400, "")

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def cloud():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.is_due, server.tokens, server.requests = False, 0, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["aws", "gcp", "azure"])
def test_each_clouds_notice_is_read_past_any_proxy(cloud, name, monkeypatch):
    monkeypatch.setattr(preemption, "_POLL_SECONDS", 0.01)
    monkeypatch.setenv("http_proxy", f"{cloud.url}/proxy")
    monkeypatch.setenv("no_proxy", "")

    async def scenario():
        heard = asyncio.Queue()
        settings = Settings(preemption_notice=name, preemption_endpoint=cloud.url)
        preemption.watch(settings, heard.put_nowait, heard.put_nowait)
        while cloud.requests < 6 and heard.empty():
            await asyncio.sleep(0.01)
        assert heard.empty()
        cloud.is_due = True
        assert await heard.get() == f"a preemption notice from {name}"

    asyncio.run(asyncio.wait_for(scenario(), 30))


def test_a_notice_for_the_only_node_suspends_the_job(training, cloud):
    flags = "-np 2 --state-dir state --preemption-notice aws --commit-interval 1000"
    job = training.launch(flags, env={"SHOAL_PREEMPTION_ENDPOINT": cloud.url})
    training.wait_for_steps(job, 2)
    cloud.is_due = True
    assert job.wait() == 75
    assert "draining after a preemption notice from aws" in job.stderr
    training.finish(training.launch("-np 1 --state-dir state"), size=1)
    assert training.repeated_steps() == 0
