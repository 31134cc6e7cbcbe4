"""Keeps a state directory to one job, by a note there that the job keeps changing.

A claim never expires, so no outage costs a job its own. It is lost only to a job that has seen it
stand still, by that job's own clock.
"""

import contextlib
import functools
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Literal

import msgspec
import psutil

from shoal.runtime.base.machine import machine_id
from shoal.runtime.storage.files import SnapshotError, Storage

CLAIM = "claim.json"
# Begins the id of a job whose reruns have the same one.
FROM_KEY = "key-"
# In seconds.
RENEWAL_INTERVAL = 2.0
WATCH = 8.0
_LOOK_INTERVAL = 0.1

Phase = Literal["running", "ending", "ended"]


class Holder(msgspec.Struct, frozen=True):
    """A process. Its id means something only in the same `space`."""

    host: str
    space: str
    pid: int
    started: float

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self) -> bool | None:
        """None if that cannot be told from here."""
        own = _this_process(os.getpid())
        if (self.host, self.space) != (own.host, own.space):
            return None
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            if not psutil.pid_exists(self.pid):
                return False
            if (process := psutil.Process(self.pid)).status() == psutil.STATUS_ZOMBIE:
                return False
            return abs(process.create_time() - self.started) < 1 or None
        return None


class Note(msgspec.Struct, frozen=True):
    job: str
    holder: Holder
    phase: Phase = "running"
    # The generation that last began from storage. It tells apart runs that share an id.
    generation: int = 0
    renewal: str = ""


class Claim:
    """One process's view of it. Every method blocks."""

    def __init__(self, storage: Storage, job: str, warn: Callable[[str], None]) -> None:
        self._storage, self._warn = storage, warn
        self._path = f"{storage.root.rstrip('/')}/{CLAIM}"
        self._own = _this_process(os.getpid())
        self._job = job or f"{self._own.space} {self._own.pid} {self._own.started}"

    def wait_for_turn(self, patience: float, leads: bool) -> None:
        """Raises SnapshotError if another job is at work there.

        Only the node that `leads` can tell its job's claim from that of a run with the same key.
        """
        note, began = self._read(), time.monotonic()
        changed_at, has_spoken = began, not leads
        while note and self._is_in_the_way(note, leads):
            time.sleep(_LOOK_INTERVAL)
            now, earlier, note = time.monotonic(), note, self._read()
            if not note or not self._is_in_the_way(note, leads):
                return
            changed_at = changed_at if note == earlier else now
            # With the same id, it may be a node of this job that has yet to hear of a change.
            is_rival = note.job != self._job or now - began > 2 * WATCH
            is_at_work = note != earlier and note.phase == "running" and is_rival
            is_silent = now - changed_at > WATCH
            if is_at_work or now - began > patience or (is_silent and note.holder.is_alive()):
                raise SnapshotError(
                    f"another job is using it ({note.holder}); end that, or choose another folder"
                )
            if is_silent:
                if leads:
                    self._warn(
                        f"the job of {note.holder} shows no sign of life, so this one goes on"
                    )
                    self._write(msgspec.structs.replace(note, phase="ended"))
                return
            if not has_spoken and now - began > RENEWAL_INTERVAL / 2:
                has_spoken = True
                self._warn(
                    f"waiting for the state directory's last job ({note.holder}) to finish"
                    if note.phase == "ending"
                    else f"watching for up to {WATCH:.0f} s whether the state directory's last job "
                    f"({note.holder}) still runs"
                )

    def take(self, patience: float) -> None:
        while True:
            self.wait_for_turn(patience, leads=True)
            began = time.monotonic()
            self._write(Note(self._job, self._own))
            # Of two jobs that both found it free, the one that wrote last has it.
            time.sleep(min(RENEWAL_INTERVAL, _LOOK_INTERVAL + 2 * (time.monotonic() - began)))
            if (note := self._read()) and note.job == self._job:
                return

    def is_ours(self) -> bool:
        return bool((note := self._read()) and note.job == self._job)

    def verify(self, generation: int) -> Note | None:
        """Raises SnapshotError unless a commit of this generation may be saved. 0 is any."""
        note = self._read()
        if note and (note.job != self._job or 0 < generation < note.generation):
            raise SnapshotError(
                f"another job ({note.holder}) has taken it over, so this one saves no more"
            )
        return note

    def renew(self, phase: Phase, generation: int, first_generation: int) -> None:
        began = time.monotonic()
        note = self.verify(generation) or Note(self._job, self._own)
        if time.monotonic() - began > WATCH / 2:
            return  # Another job may have taken it since it was read.
        if phase != "ended" or note.holder == self._own:
            self._write(Note(self._job, self._own, phase, max(note.generation, first_generation)))

    def _is_in_the_way(self, note: Note, leads: bool) -> bool:
        if note.phase == "ended" or note.holder.is_alive() is False:
            return False
        if note.job != self._job:
            return True
        is_unsure = self._job.startswith(FROM_KEY) and note.holder != self._own
        return is_unsure and (leads or note.phase == "ending")

    def _read(self) -> Note | None:
        try:
            return msgspec.json.decode(self._storage.read_note(self._path), type=Note)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    def _write(self, note: Note) -> None:
        self._storage.make_folder(self._storage.root)
        self._storage.seal(self._path, msgspec.structs.replace(note, renewal=secrets.token_hex(4)))


@functools.cache
def _this_process(pid: int) -> Holder:
    space = f"{machine_id()} {os.readlink('/proc/self/ns/pid')}"
    return Holder(socket.gethostname(), space, pid, psutil.Process(pid).create_time())
