"""Check that this machine, or the given hosts, can run a job, and say how to fix what cannot."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shoal.launcher.base import values
from shoal.launcher.cli.doctor.facts import MARK
from shoal.launcher.hosts import lists
from shoal.launcher.hosts.lists import Host
from shoal.launcher.hosts.starters import SshOptions, Starter, starters_for
from shoal.runtime.base.programs import LAUNCH, module_command

# For torch's import, beside the time to connect.
_IMPORT_SECONDS = 60
_HOSTS_AT_ONCE = 32
# The first whose pattern is in the error message is the fix.
_FIXES = {
    "Permission denied": "install your key with ssh-copy-id, or name it with -i",
    "Host key verification failed": "connect once with ssh and accept the host's key",
    "Could not resolve": "check the name, or give an address",
    "Connection refused": "start sshd there, or give its port with -p",
    "timed out|No route|unreachable": "check that the host is up, and that no firewall drops ssh",
    "No module named|not found": f"install Shoal there, for {sys.executable} or its python3",
    "No such file": "install ssh (Debian: openssh-client)",
    "": "run ssh to it by hand, and see that a login prints no error",
}
_NETWORK_FIX = (
    "let the hosts and this machine reach each other on all TCP ports, "
    "or choose a network with --network-interface"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    listed = parser.add_mutually_exclusive_group()
    listed.add_argument(
        "-H", "--hosts", default="localhost", help="as for launch (default: this machine)"
    )
    listed.add_argument(
        "-hostfile", "--hostfile", type=values.non_empty, metavar="FILE", help="as for launch"
    )
    parser.add_argument("-p", "--ssh-port", type=values.port, metavar="PORT", help="as ssh's -p")
    parser.add_argument("-i", "--ssh-identity-file", metavar="FILE", help="as ssh's -i")
    parser.add_argument("--network-interface", metavar="NAMES", help="as for launch")
    parser.add_argument(
        "--timeout",
        type=values.positive_integer,
        default=15,
        metavar="SECONDS",
        help="for a host to answer (default: %(default)s)",
    )


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        listed = (
            lists.read_hostfile(arguments.hostfile)
            if arguments.hostfile
            else lists.parse_host_list(arguments.hosts)
        )
    except ValueError as error:
        parser.error(str(error))
    ssh = SshOptions(arguments.ssh_port, arguments.ssh_identity_file, arguments.timeout)
    starters = starters_for(listed, ssh, "shoal.launcher.cli.doctor.facts")
    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
        answers = list(pool.map(lambda each: _ask(each, arguments.timeout), starters))
    first = next((each for each in answers if isinstance(each, dict)), {})
    problems = 0
    for starter, answer in zip(starters, answers, strict=True):
        print(f"{starter.host}{' (over ssh)' * starter.is_remote}:")
        if isinstance(answer, dict):
            print(_describe(answer))
        for problem, fix in _problems(answer, first):
            print(f"  problem: {problem}\n  fix: {fix}")
            problems += 1
    sound = [host for host, answer in zip(listed, answers, strict=True) if isinstance(answer, dict)]
    problems += bool(sound) and not _try_a_job(sound, arguments)
    if any(isinstance(each, dict) and each["gpus"] for each in answers):
        print("GPUs are not tried here: run scripts/gpu-check in Shoal's source (docs/gpus.md)")
    print(f"{problems} problem(s)" if problems else "no problems")
    return 1 if problems else 0


def _ask(starter: Starter, timeout: int) -> dict[str, Any] | str:
    """The host's facts, or why there are none."""
    output, failure = _run(starter.command, timeout + _IMPORT_SECONDS)
    if MARK not in output:
        return failure or "it printed nothing"
    facts: dict[str, Any] = json.loads(output.rpartition(MARK)[2].partition("\n")[0])
    return facts


def _run(command: list[str], timeout: float) -> tuple[str, str]:
    """Its output, and on failure the end of its errors."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", str(error) if isinstance(error, OSError) else f"timed out after {timeout:g} s"
    last = " ".join(done.stderr.rpartition("shoal: ")[2].split())[-400:]
    return done.stdout, (last or f"status {done.returncode}") if done.returncode else ""


def _describe(facts: dict[str, Any]) -> str:
    engines = ", ".join(name for name, is_there in facts["engines"].items() if is_there) or "none"
    return (
        f"  Shoal {facts['shoal']}, Python {facts['python']}, torch {facts['torch'] or 'missing'}\n"
        f"  engines: {engines}; kernels: {facts['kernels']}; "
        f"{facts['cores']} cores, {facts['gpus']} GPUs"
    )


def _problems(answer: dict[str, Any] | str, first: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if isinstance(answer, str):
        yield answer, next(fix for pattern, fix in _FIXES.items() if re.search(pattern, answer))
        return
    if not answer["torch"]:
        yield "torch cannot be imported", "pip install torch"
    elif answer["gpus"] and not answer["engines"]["NCCL"]:
        yield "it has GPUs, but its torch has no NCCL", "install a CUDA build of torch"
    for name, parts in (("shoal", 3), ("python", 2), ("torch", 2)):
        own, theirs = (str(each[name]).split(".")[:parts] for each in (answer, first))
        if answer[name] and first[name] and own != theirs:
            yield (
                f"{name} is {answer[name]} here, but {first[name]} on the first host",
                "install the same version on every host",
            )


def _try_a_job(listed: list[Host], arguments: argparse.Namespace) -> bool:
    command = [*LAUNCH, f"--start-timeout={arguments.timeout}"]
    for flag in ("ssh_port", "ssh_identity_file", "network_interface"):
        if value := getattr(arguments, flag):
            command.append(f"--{flag.replace('_', '-')}={value}")
    with tempfile.NamedTemporaryFile("w") as hostfile:
        for host in listed:
            options = {"user": host.user, "port": host.port}
            print(
                host.name, *(f"{k}={v}" for k, v in options.items() if v), file=hostfile, flush=True
            )
        command += [
            f"--hostfile={hostfile.name}",
            f"-np={max(2, len(listed))}",
            "--stall-check-shutdown-time-seconds=60",
        ]
        command += module_command("shoal._bench.links")
        output, failure = _run(command, arguments.timeout + 120 + 5 * len(listed))
    print("a trial job:")
    for rank, rate, seconds in re.findall(r"link (\d+) (\S+) (\S+)", output):
        way = (
            f"{listed[0].name} to {listed[int(rank)].name}"
            if len(listed) > 1
            else "between two ranks"
        )
        print(f"  {way}: {float(rate) / 1e6:,.0f} MB/s, round trip {float(seconds) * 1e6:,.0f} µs")
    if failure:
        print(f"  problem: {failure}\n  fix: {_NETWORK_FIX}")
    return not failure
