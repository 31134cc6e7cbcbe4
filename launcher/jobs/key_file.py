"""The secret that a coordinator and the nodes that join it share."""

import contextlib
import hashlib
import os
import secrets
import stat
from pathlib import Path

import zmq
from zmq.utils import z85

from shoal.launcher.base.text_file import read_text
from shoal.runtime.transport.sockets import Keys

_SHORTEST = 32


def create_if_missing(path: str) -> None:
    """It appears whole, since nodes may be waiting for it."""
    target = Path(os.path.expanduser(path))
    if os.path.exists(target):
        return
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secrets.token_hex(32) + "\n")
        with contextlib.suppress(FileExistsError):
            os.link(draft, target)
        draft.unlink()
    except OSError as error:
        raise ValueError(f"cannot create {path}: {error.strerror}") from None


def read_keys(path: str) -> tuple[Keys, Keys]:
    """The coordinator's keys, and the nodes'."""
    return _derive_both(_read_secret(path))


def keys_for_meeting(name: str, path: str | None) -> tuple[Keys, Keys]:
    """Without a file they keep out only other jobs, since anyone can work them out."""
    return _derive_both(f"{_read_secret(path) if path else ''} rendezvous {name!a}")


def _read_secret(path: str) -> str:
    secret = read_text(path).strip()
    if os.stat(os.path.expanduser(path)).st_mode & stat.S_IROTH:
        fix = f"run: chmod 600 {path}, or give its Kubernetes volume defaultMode: 0440"
        raise ValueError(f"anyone can read {path}; {fix}")
    if len(secret) < _SHORTEST:
        raise ValueError(
            f"{path} must hold at least {_SHORTEST} characters, as from: openssl rand -hex 32"
        )
    return secret


def fingerprint(public_key: bytes) -> str:
    return hashlib.sha256(public_key).hexdigest()[:16]


def _derive_both(secret: str) -> tuple[Keys, Keys]:
    return _derive(secret, "coordinator"), _derive(secret, "node")


def _derive(secret: str, role: str) -> Keys:
    key: bytes = z85.encode(hashlib.sha256(f"shoal {role} {secret}".encode()).digest())
    return zmq.curve_public(key), key
