"""A real S3 server on loopback, and a proxy that delays or breaks what passes to it."""

import contextlib
import json
import os
import queue
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from support.jobs import wait_until

BUCKET = "runs"
_REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) /\S*")
_CHUNK_BYTES = 1 << 20


class Server:
    """MinIO, with one bucket."""

    @staticmethod
    def why_unavailable():
        if not (shutil.which("minio") and shutil.which("mc")):
            return "needs minio and mc (conda-forge: minio-server minio-client)"
        return None

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            self.folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="shoal-s3-")))
            with socket.create_server(("127.0.0.1", 0)) as free:
                self.port = free.getsockname()[1]
            self.admin = ("admin", secrets.token_hex(16))
            settings = {f"MINIO_{each}": "off" for each in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
            settings |= {"MINIO_ROOT_USER": self.admin[0], "MINIO_ROOT_PASSWORD": self.admin[1]}
            with (self.folder / "log").open("wb") as log:
                server = subprocess.Popen(
                    ["minio", "server", f"--address=127.0.0.1:{self.port}", self.folder / "data"],
                    env=self._bare_environment() | settings,
                    stdout=log,
                    stderr=log,
                )
            undo.callback(server.wait)
            undo.callback(server.kill)
            wait_until(
                lambda: not self.client("mb", f"s3/{BUCKET}", check=False).returncode,
                (self.folder / "log").read_text,
            )
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def client(self, *words, port=None, check=True):
        """Runs the server's own client, which knows it as "s3"."""
        alias = "http://{}:{}@127.0.0.1:{}".format(*self.admin, port or self.port)
        env = self._bare_environment() | {"MC_HOST_s3": alias}
        return subprocess.run(["mc", *words], env=env, check=check, capture_output=True, text=True)

    def environment(self, port=None, user=None):
        """All that a client needs, so that it looks nowhere else."""
        name, secret = user or self.admin
        return {
            "AWS_ACCESS_KEY_ID": name,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1,localhost",
        }

    def user_limited_to(self, prefix):
        name, secret = secrets.token_hex(4), secrets.token_hex(16)
        actions = ["GetObject", "PutObject", "DeleteObject", "AbortMultipartUpload"]
        statements = [
            {
                "Action": [f"s3:{a}" for a in actions],
                "Resource": [f"arn:aws:s3:::{BUCKET}/{prefix}/*"],
            },
            {
                "Action": ["s3:ListBucket"],
                "Resource": [f"arn:aws:s3:::{BUCKET}"],
                "Condition": {"StringLike": {"s3:prefix": [f"{prefix}/*"]}},
            },
        ]
        allowed = [each | {"Effect": "Allow"} for each in statements]
        policy = self.folder / f"{name}.json"
        policy.write_text(json.dumps({"Version": "2012-10-17", "Statement": allowed}))
        self.client("admin", "user", "add", "s3", name, secret)
        self.client("admin", "policy", "create", "s3", name, policy)
        self.client("admin", "policy", "attach", "s3", name, "--user", name)
        return name, secret

    def listing(self, path, *flags):
        lines = self.client("ls", "--json", *flags, f"s3/{path}").stdout.splitlines()
        return [json.loads(line)["key"].rstrip("/") for line in lines]

    def _bare_environment(self):
        return {"PATH": os.environ["PATH"], "HOME": str(self.folder)}


class Proxy:
    """`on_request` gets each one's method and path. It may wait, or raise OSError to hang up."""

    def __init__(self, port, round_trip=0.0, listener=None):
        self._target, self._delay = port, round_trip / 2
        self._listener = listener or socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.on_request = lambda line: None

    def __enter__(self):
        _in_background(self._accept)
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _in_background(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._target)) as server,
        ):
            replies = _in_background(self._carry, server, client)
            self._carry(client, server)
            replies.join()

    def _carry(self, source, target):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        line = queue.Queue(64)
        delivery = _in_background(self._deliver, line, target)
        with contextlib.suppress(OSError):
            while data := source.recv(_CHUNK_BYTES):
                if request := _REQUEST.match(data):
                    self.on_request(request[0].decode())
                line.put((time.monotonic() + self._delay, data))
        line.put(None)
        delivery.join()
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _deliver(line, target):
        for due, data in iter(line.get, None):
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            with contextlib.suppress(OSError):
                target.sendall(data)


def _in_background(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread
