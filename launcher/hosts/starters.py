"""The commands that start a daemon: here, over ssh, or through Slurm."""

import contextlib
import ipaddress
import math
import shlex
import socket
import sys
import threading
import time
from dataclasses import dataclass

from shoal.launcher.hosts.lists import Host
from shoal.runtime.base.programs import module_command
from shoal.runtime.transport.beacon import local_addresses

_DAEMON = "shoal.runtime.daemon"
# The launcher's interpreter if the host has one there, and otherwise the one on its PATH.
_FIND_PYTHON = 'p=$0; [ -x "$p" ] || p=$(command -v python3); exec "${p:-$0}" -P -m '
_RESOLVE_SECONDS = 2.0


@dataclass(frozen=True)
class Starter:
    host: str
    command: list[str]
    # What the process is called in messages.
    name: str = "the daemon"
    is_remote: bool = False


@dataclass(frozen=True)
class SshOptions:
    port: int | None
    identity_file: str | None
    start_timeout: float
    # Seconds of silence to sit out, since a daemon ends with its ssh.
    patience: float = 0.0

    def arguments(self) -> list[str]:
        # Nobody could answer a prompt. A connection gives up early enough to say why, and one that
        # falls silent ends within a minute, unless it must be patient.
        timeout = max(1, math.floor(self.start_timeout * 0.8))
        options = ["BatchMode=yes", f"ConnectTimeout={timeout}", "ServerAliveInterval=15"]
        if self.patience:
            options.append(f"ServerAliveCountMax={3 + math.ceil(min(self.patience, 1e9) / 15)}")
        words = [word for option in options for word in ("-o", option)]
        return words + (["-i", self.identity_file] if self.identity_file else [])


def starters_for(hosts: list[Host], ssh: SshOptions, module: str = _DAEMON) -> list[Starter]:
    """Each name for this machine is a node of its own, and needs no ssh."""
    local = _names_of_this_machine([host.name for host in hosts if not (host.user or host.port)])
    return [
        _over_ssh(host, ssh, module)
        if host.name not in local or host.user or host.port
        else here(host.name, module)
        for host in hosts
    ]


def is_this_machine(name: str) -> bool:
    """A scheduler may publish a name only after it has started the machine."""
    return name.partition(".")[0] == socket.gethostname() or bool(_names_of_this_machine([name]))


def here(name: str, module: str = _DAEMON) -> Starter:
    return Starter(name, module_command(module))


def through_slurm(host: str, gpus: int) -> Starter:
    """A step of its own, which shares all that the job has on that node."""
    flags = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--overlap", "--whole"]
    flags += ["--cpu-bind=none", "--mpi=none", "--quiet", "--job-name=shoal-daemon"]
    flags += [f"--gpus={gpus}"] if gpus else []
    return Starter(
        host, ["srun", *flags, "sh", "-c", _FIND_PYTHON + _DAEMON, sys.executable], "srun", True
    )


def _over_ssh(host: Host, ssh: SshOptions, module: str) -> Starter:
    command = ["ssh", "-T", "-o", "RemoteCommand=none", *ssh.arguments()]
    if port := host.port or ssh.port:
        command += ["-p", str(port)]
    if host.user:
        command += ["-l", host.user]
    # Only this fixed script meets the login shell. The job's own words go over standard input.
    remote = shlex.join(["sh", "-c", _FIND_PYTHON + module, sys.executable])
    return Starter(host.name, [*command, "--", host.name, f"exec {remote}"], "ssh", True)


def _names_of_this_machine(names: list[str]) -> set[str]:
    own = {ipaddress.ip_address(address) for address in local_addresses()}
    found = {name for name in names if name.lower() in ("localhost", socket.gethostname().lower())}

    def check(name: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            for *_, (text, *_) in socket.getaddrinfo(name, None):
                address = ipaddress.ip_address(text)
                if address.is_loopback or address in own:
                    found.add(name)

    # A name may be only an alias in the ssh config, and a resolver can take long to say so.
    threads = [threading.Thread(target=check, args=[n], daemon=True) for n in set(names) - found]
    deadline = time.monotonic() + _RESOLVE_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return set(found)
