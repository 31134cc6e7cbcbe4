"""A small cluster on one machine. A host is a network namespace with its own name and sshd.

The launcher runs on "head", which also holds the bridge. Nothing has a route out, and nothing is
added to the machine's own network.
"""

import contextlib
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from support.jobs import wait_until

SSHD = "/usr/sbin/sshd"
# Each host's link has another name. "locked" wants a password, and "bare" lacks Shoal.
LINKS = {"a": "eth0", "b": "ens5", "c": "enp1s0", "locked": "eth0", "bare": "eth0", "mute": "eth0"}
ADDRESSES, IPV6 = {}, {}


def add_hosts(*names):
    """Call this before making a Lab."""
    LINKS.update(dict.fromkeys(names, "eth0"))
    for number, name in enumerate(["head", *LINKS], 1):
        ADDRESSES[name], IPV6[name] = f"10.213.0.{number}", f"fd00:213::{number}"


add_hosts()


def run(*command, **options):
    return subprocess.run(
        command, check=True, capture_output=True, text=True, timeout=60, **options
    )


class Lab:
    @staticmethod
    def why_unavailable():
        if os.geteuid() != 0:
            return "network namespaces need root"
        missing = [tool for tool in ("ip", "tc", "nft", "ssh", SSHD) if not shutil.which(tool)]
        return missing and f"needs {', '.join(missing)} (Debian: iproute2 nftables openssh-server)"

    def __enter__(self):
        self._tag = f"shoal-{secrets.token_hex(3)}"
        self._services = []
        self._adopted = set()
        with contextlib.ExitStack() as undo:
            self.folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="shoal-lab-")))
            for name in ADDRESSES:
                run("ip", "netns", "add", self._namespace(name))
                undo.callback(self._remove, name)
            self._write_files()
            self._wire()
            self._start_sshd()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()
        for service in self._services:
            service.wait(60)

    def on(self, host, *command):
        """The command that runs `command` on the host."""
        binds = {"/etc/hosts": f"{host}.hosts", "/etc/resolv.conf": "resolv.conf"}
        binds["/etc/ssh/ssh_config"] = "ssh_config"
        steps = [f"hostname {host}"]
        steps += [f"mount --bind {self.folder / name} {path}" for path, name in binds.items()]
        if host == "bare":
            steps.append(f"mount -t tmpfs tmpfs {shlex.quote(sysconfig.get_path('purelib'))}")
        script = " && ".join([*steps, 'exec "$@"'])
        inside = ["ip", "netns", "exec", self._namespace(host), "unshare", "--uts", "--mount"]
        return [*inside, "sh", "-c", script, "sh", *map(str, command)]

    def serve(self, host, *command):
        """Starts a server that is no part of any job."""
        with (self.folder / f"{host}.log").open("ab") as log:
            server = subprocess.Popen(self.on(host, *command), stdout=log, stderr=log)
        self._services.append(server)
        return server

    def adopt(self, pids):
        """Counts these processes as servers too."""
        self._adopted |= pids

    def processes(self, host):
        """The ids of all that runs on the host, apart from its servers."""
        servers = {service.pid for service in self._services} | self._adopted
        pids = run("ip", "netns", "pids", self._namespace(host)).stdout.split()
        return {int(pid) for pid in pids} - servers

    def wait_until_clean(self):
        def leftovers():
            return {host: pids for host in ADDRESSES if (pids := self.processes(host))}

        wait_until(lambda: not leftovers(), lambda: f"the end of {leftovers()}", 30)

    @contextlib.contextmanager
    def shaped(self, host, rate):
        """Limits what the host sends."""
        qdisc, where = ["tc", "-n", self._namespace(host), "qdisc"], ["dev", LINKS[host], "root"]
        run(*qdisc, "add", *where, "tbf", "rate", rate, "burst", "256kb", "latency", "20ms")
        try:
            yield
        finally:
            run(*qdisc, "delete", *where)

    def delay(self, host, milliseconds):
        """In each direction, until the lab ends. It needs vde-switch and vde-wirefilter.

        Not every kernel has netem, so the packets take a detour through two tap devices.
        """
        near, far, switch = f"near-{host}", f"far-{host}", self.folder / f"{host}.switch"
        self._configure(
            "head",
            f"link add via-{host} type bridge",
            *(f"tuntap add {tap} mode tap" for tap in (near, far)),
            *(f"link set {each} master via-{host} up" for each in (f"to-{host}", near)),
            f"link set {far} master lan up",
            f"link set via-{host} up",
        )
        # Both end when their input does.
        wire = f"sleep infinity | wirefilter -v {switch}:tap://{far} -d {milliseconds}"
        self.serve("head", "sh", "-c", f"sleep infinity | vde_switch --hub -t {near} -s {switch}")
        wait_until((switch / "ctl").exists, "vde_switch")
        self.serve("head", "sh", "-c", wire)

    def bytes_sent(self, host):
        shown = run(
            "ip", "-n", self._namespace(host), "-json", "-stats", "link", "show", LINKS[host]
        )
        return json.loads(shown.stdout)[0]["stats64"]["tx"]["bytes"]

    def firewall(self, host, rule):
        """Replaces the host's rule for incoming packets."""
        chain = f"chain incoming {{\ntype filter hook input priority 0\n{rule}\n}}"
        rules = f"flush ruleset\ntable inet lab {{ {chain}\n}}"
        run("ip", "netns", "exec", self._namespace(host), "nft", "-f", "-", input=rules)

    def _namespace(self, host):
        return f"{self._tag}-{host}"

    def _remove(self, host):
        for pid in run("ip", "netns", "pids", self._namespace(host)).stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        run("ip", "netns", "delete", self._namespace(host))

    def _configure(self, host, *commands):
        run("ip", "-n", self._namespace(host), "-batch", "-", input="\n".join(commands) + "\n")

    def _wire(self):
        self._configure("head", "link add lan type bridge")
        for host, link in LINKS.items():
            peer = f"peer name {link} netns {self._namespace(host)}"
            self._configure("head", f"link add to-{host} type veth {peer}")
            self._configure("head", f"link set to-{host} master lan up")
        for host, link in {"head": "lan", **LINKS}.items():
            self._configure(
                host,
                "link set lo up",
                f"address add {ADDRESSES[host]}/24 dev {link}",
                f"address add {IPV6[host]}/64 dev {link} nodad",
                f"link set {link} up",
                # Two decoys that lead nowhere, with the same address on every host.
                "link add docker0 type bridge",
                "address add 172.17.0.1/16 dev docker0",
                "link set docker0 up",
                "link add data0 type veth peer name data1",
                "address add 10.1.0.1/24 dev data0",
                "link set data0 up",
                "link set data1 up",
            )
        self.firewall("mute", "drop")

    def _write_files(self):
        folder = self.folder
        for key in ("host_key", "user_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        known = [*LINKS, *(IPV6[host] for host in LINKS), *(ADDRESSES[host] for host in LINKS)]
        (folder / "known_hosts").write_text(
            f"{','.join(known)} {(folder / 'host_key.pub').read_text()}"
        )
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (folder / ".bashrc").write_text("echo Welcome; printf 'to the cluster'\n")
        for host in ADDRESSES:
            # As on Debian, each host's own name leads to loopback.
            lines = [
                f"{'127.0.1.1' if name == host else ip} {name}" for name, ip in ADDRESSES.items()
            ]
            lines.append(f"{IPV6['head']} head6")
            (folder / f"{host}.hosts").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        (folder / "ssh_config").write_text(
            f"Host nickname\n HostName b\nHost stranger\n HostName b\n HostKeyAlias stranger\n"
            f"Host *\n IdentityFile {folder}/user_key\n UserKnownHostsFile {folder}/known_hosts\n"
            " KexAlgorithms curve25519-sha256\n"
        )
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\n"
            f"PidFile none\nUsePAM no\nPermitRootLogin yes\nSetEnv HOME={folder}\n"
        )

    def _start_sshd(self):
        Path("/run/sshd").mkdir(exist_ok=True)
        for host in LINKS:
            keys = f"PubkeyAuthentication={'no' if host == 'locked' else 'yes'}"
            self.serve(host, SSHD, "-D", "-e", "-f", self.folder / "sshd_config", "-o", keys)
        for host in LINKS:
            log = self.folder / f"{host}.log"
            wait_until(lambda log=log: "listening on" in log.read_text(), log.read_text)
