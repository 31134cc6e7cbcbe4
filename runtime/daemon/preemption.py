"""Asks a cloud's metadata service whether this machine is about to be taken away."""

import asyncio
import http.client
import json
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator

from shoal.runtime.control.settings import Settings
from shoal.runtime.control.stdio import Notice

_LINK_LOCAL = "http://169.254.169.254"
_POLL_SECONDS = 1.0
# Azure's first answer may take two minutes, and Google's waits for a change.
_TIMEOUT = 150.0

Get = Callable[..., str]


def watch(
    settings: Settings, on_notice: Callable[[str], None], warn: Callable[[Notice], None]
) -> None:
    """Polls on a thread, and calls back on the running event loop."""
    loop, cloud = asyncio.get_running_loop(), settings.preemption_notice
    polls, default = _CLOUDS[cloud]
    base = (settings.preemption_endpoint or default).rstrip("/")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path: str, headers: dict[str, str], method: str = "GET") -> str:
        request = urllib.request.Request(base + path, headers=headers, method=method)
        with opener.open(request, timeout=_TIMEOUT) as response:
            return str(response.read(1 << 20), "utf-8").strip()

    def poll() -> None:
        has_warned = False
        while True:
            try:
                for is_preempted in polls(get):
                    if is_preempted:
                        loop.call_soon_threadsafe(on_notice, f"a preemption notice from {cloud}")
                        return
                    has_warned = False
                    time.sleep(_POLL_SECONDS)
            except (
                OSError,
                ValueError,
                LookupError,
                TypeError,
                http.client.HTTPException,
            ) as error:
                if not has_warned:
                    text = f"cannot read preemption notices at {base}: {error!r}; still trying"
                    loop.call_soon_threadsafe(warn, Notice(text))
                has_warned = True
                time.sleep(_POLL_SECONDS)

    threading.Thread(target=poll, daemon=True).start()


def _aws(get: Get) -> Iterator[bool]:
    token = ""
    while True:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        token = token or get("/latest/api/token", lifetime, "PUT")
        try:
            text = get(
                "/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token}
            )
        except urllib.error.HTTPError as error:
            if error.code not in (401, 404):
                raise
            token = token if error.code == 404 else ""
            yield False
        else:
            yield bool(json.loads(text)["action"])


def _gcp(get: Get) -> Iterator[bool]:
    # A plain read comes before each wait, which would miss a change that has already happened.
    while True:
        for query in ("", "?wait_for_change=true&timeout_sec=5"):
            path = f"/computeMetadata/v1/instance/preempted{query}"
            yield get(path, {"Metadata-Flavor": "Google"}) == "TRUE"


def _azure(get: Get) -> Iterator[bool]:
    headers = {"Metadata": "true"}
    # Events may be about other machines of the same group.
    name = get("/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers)
    while True:
        events = json.loads(get("/metadata/scheduledevents?api-version=2020-07-01", headers))
        yield any(
            event["EventType"] == "Preempt" and name in event["Resources"]
            for event in events["Events"]
        )


_CLOUDS = {
    "aws": (_aws, _LINK_LOCAL),
    "gcp": (_gcp, "http://metadata.google.internal"),
    "azure": (_azure, _LINK_LOCAL),
}
