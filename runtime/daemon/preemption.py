"""Asks a cloud's metadata service whether this machine is about to be taken away."""

import asyncio
import contextlib
import email.utils
import json
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Callable

from shoal.runtime.base.settings import Settings
from shoal.runtime.base.threads import start_thread
from shoal.runtime.protocol.stdio import Notice

_POLL_SECONDS = 1.0
# A notice may give only 30 s, so a request that is stuck is soon made anew.
_TIMEOUT = 2.0
# Azure turns its events on at the first request, which may take two minutes.
_FIRST_AZURE_TIMEOUT = 150.0
# Maintenance may be announced days ahead. The node trains until this and the grace period are left.
_LEAD_SECONDS = 120.0
_PREEMPTION = "a preemption notice"

# Returns what has been announced, if that calls for a drain now.
WorkerRequest = Callable[[], str | None]


def watch(
    settings: Settings, on_notice: Callable[[str], None], warn: Callable[[Notice], None]
) -> None:
    """Polls on threads, and calls back on the running event loop."""
    loop, name = asyncio.get_running_loop(), settings.preemption_notice
    cloud = _CLOUDS[name](settings)

    def call(callback: Callable[..., None], argument: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and the node is gone.
            loop.call_soon_threadsafe(callback, argument)

    def poll(topic: str, ask: WorkerRequest) -> None:
        is_failing = False
        while not loop.is_closed():
            try:
                if announced := ask():
                    call(on_notice, f"{announced} from {name}")
                    return
                is_failing = False
            except Exception as error:  # No answer, however odd, may end the watch.
                if not is_failing:
                    what = f"{socket.gethostname()} cannot read {topic} at {cloud.base}"
                    why = f"{type(error).__name__}: {error}"
                    call(warn, Notice(f"{what}: {why:.200}; still trying"))
                is_failing = True
            time.sleep(_POLL_SECONDS)

    # A thread each, so that one which fails or is stuck does not hide another's notice.
    for each in cloud.requests().items():
        start_thread(poll, *each)


class _Cloud:
    ADDRESS = "http://169.254.169.254"

    def __init__(self, settings: Settings) -> None:
        self.base = (settings.preemption_endpoint or self.ADDRESS).rstrip("/")
        self._lead = _LEAD_SECONDS + settings.grace_period
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def requests(self) -> dict[str, WorkerRequest]:
        raise NotImplementedError

    def _request(
        self, path: str, headers: dict[str, str], method: str = "GET", timeout: float = _TIMEOUT
    ) -> str:
        request = urllib.request.Request(self.base + path, headers=headers, method=method)
        with self._opener.open(request, timeout=timeout) as response:
            return str(response.read(1 << 20), "utf-8").strip()

    def _is_near(self, date: str) -> bool:
        return email.utils.parsedate_to_datetime(date).timestamp() - time.time() < self._lead


class _Aws(_Cloud):
    _token = ""

    def requests(self) -> dict[str, WorkerRequest]:
        return {"preemption notices": self._spot, "maintenance notices": self._maintenance}

    def _spot(self) -> str | None:
        text = self._read("spot/instance-action")
        return _PREEMPTION if text and json.loads(text)["action"] else None

    def _maintenance(self) -> str | None:
        for event in json.loads(self._read("events/maintenance/scheduled") or "[]"):
            if event["State"] == "active" and self._is_near(event["NotBefore"]):
                return f"a notice of {event['Code']}"
        return None

    def _read(self, item: str) -> str:
        """Empty if there is no such item."""
        if token := self._token:
            try:
                return self._read_with(token, item)
            except urllib.error.HTTPError as error:
                if error.code != 401:  # The token has expired.
                    raise
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        self._token = self._request("/latest/api/token", lifetime, "PUT")
        return self._read_with(self._token, item)

    def _read_with(self, token: str, item: str) -> str:
        try:
            return self._request(f"/latest/meta-data/{item}", {"X-aws-ec2-metadata-token": token})
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            return ""


class _Gcp(_Cloud):
    ADDRESS = "http://metadata.google.internal"

    def requests(self) -> dict[str, WorkerRequest]:
        return {"preemption notices": self._spot, "maintenance notices": self._maintenance}

    def _spot(self) -> str | None:
        return {"TRUE": _PREEMPTION, "FALSE": None}[self._read("preempted")]

    def _maintenance(self) -> str | None:
        # A live migration keeps the machine's memory. A stop is an hour away with GPUs and else a
        # minute, but nothing says when it was announced.
        is_stop = self._read("maintenance-event") == "TERMINATE_ON_HOST_MAINTENANCE"
        return "a notice of host maintenance" if is_stop else None

    def _read(self, item: str) -> str:
        return self._request(f"/computeMetadata/v1/instance/{item}", {"Metadata-Flavor": "Google"})


class _Azure(_Cloud):
    _name = ""
    # The restarts that had begun at the first answer. One stays listed after the machine is back.
    _past: set[str] | None = None

    def requests(self) -> dict[str, WorkerRequest]:
        return {"preemption notices": self._scheduled}

    def _scheduled(self) -> str | None:
        events = self._own_events()
        if self._past is None:
            restarts = [each for each in events if each["EventType"] in ("Reboot", "Redeploy")]
            self._past = {each["EventId"] for each in restarts if not each["NotBefore"]}
        for event in events:
            if (kind := event["EventType"]) == "Preempt":
                return _PREEMPTION
            # The other kind, Freeze, only pauses it. An event that has begun has no date.
            if kind in ("Terminate", "Reboot", "Redeploy") and event["EventId"] not in self._past:
                date = event["NotBefore"]
                if not date or self._is_near(date):
                    return f"a notice of {kind}"
        return None

    def _own_events(self) -> list[dict[str, str]]:
        """Those of other machines in the same group are listed too."""
        headers = {"Metadata": "true"}
        path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
        self._name = self._name or self._request(path, headers)
        timeout = _FIRST_AZURE_TIMEOUT if self._past is None else _TIMEOUT
        path = "/metadata/scheduledevents?api-version=2020-07-01"
        events = json.loads(self._request(path, headers, timeout=timeout))["Events"]
        return [event for event in events if self._name in event["Resources"]]


_CLOUDS: dict[str, type[_Cloud]] = {"aws": _Aws, "gcp": _Gcp, "azure": _Azure}
