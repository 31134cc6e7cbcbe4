"""Jobs on hosts that have only ssh and Shoal.

In the lab, links have different names, each host's name leads to loopback, every host has two decoy
interfaces, and logging in prints a welcome.
"""

import contextlib
import importlib.metadata
import json
import re
import signal
import sys

import psutil
import pytest

from support.network import ADDRESSES, IPV6

STUBBORN = """
    subprocess.run("setsid -f sh -c 'trap \\"\\" TERM INT; sleep 1000'", shell=True, check=True)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, lambda number, _: print("got", signal.Signals(number).name))
    sh.init()
    print("ready")
    while True:
        time.sleep(1)
"""


def test_no_flag_is_needed(head, exercise):
    job = head("launch", "-np", "4", "-H", "a:2,b:1,c:8", *exercise).succeed()
    assert job.lines(0) == ["places: a/0/0 a/0/1 b/1/0 c/2/0"]
    assert job.stderr == ""


def test_a_hostfile_with_an_alias_a_user_ipv6_and_this_machine(head, jobs, exercise):
    text = f"\ufeff# ours\r\nnickname\tslots=1\r\n\r\nroot@[{IPV6['a']}]:1\r\nlocalhost # rest\r\n"
    (jobs.folder / "hosts").write_text(text, newline="")
    job = head("launch", "-np", "4", "--hostfile", "hosts", *exercise).succeed()
    assert job.lines(0) == ["places: b/0/0 a/1/0 head/2/0 head/2/1"]


def test_hosts_that_reach_each_other_only_by_ipv6(head, lab, exercise):
    lab.firewall("a", f"ip saddr {ADDRESSES['b']} drop")
    try:
        job = head("launch", "--verbose", "-H", "a,b", *exercise).succeed()
    finally:
        lab.firewall("a", "")
    assert f"starting on a at {IPV6['a']}, b at {IPV6['b']}" in job.stderr


@pytest.mark.parametrize(
    ("interface", "message"),
    [
        ("docker0", "b cannot reach a at 172.17.0.1"),
        ("eth0", "b: ssh exited with status 1\n  no address on interface eth0; this host has"),
    ],
)
def test_a_wrong_choice_of_interface_is_named(head, interface, message):
    job = head("launch", "-H", "a,b", "--network-interface", interface, "true")
    assert job.wait() == 1
    assert message in job.report


def test_each_host_that_fails_is_named_with_its_cause(head):
    job = head("launch", "--start-timeout", "8", "-H", "a,locked,mute,bare,stranger,typo", "true")
    assert job.wait() == 1
    causes = dict(entry.split(": ", 1) for entry in job.report.replace("\n  ", " ").splitlines())
    assert set(causes) == {"locked", "mute", "bare", "stranger", "typo"}
    assert "Permission denied" in causes["locked"]
    assert "timed out" in causes["mute"]
    assert sys.executable in causes["bare"]
    assert "No module named 'shoal'" in causes["bare"]
    assert "Host key verification failed" in causes["stranger"]
    assert "Could not resolve" in causes["typo"]


def test_ctrl_c_while_connecting_leaves_no_ssh(head, lab):
    job = head("launch", "--verbose", "-H", "a,mute", "true")
    job.wait_for("running ssh", 2)
    job.process.send_signal(signal.SIGINT)
    assert job.wait(15) == 130
    assert not lab.processes("head")


def test_variables_and_arguments_arrive_intact_and_on_no_command_line(head, lab, jobs):
    variables = {f"BIG{i}": f"secret '{i}\" $(touch hacked)\n" * 4000 for i in range(2)}
    script = jobs.script(
        """
        import json
        print(json.dumps([os.getcwd(), sys.argv[1:], dict(os.environ)]))
        signal.pause()
        """
    )
    words = ["; touch hacked", "`touch hacked`", "-oProxyCommand=touch hacked"]
    private = {"CUDA_VISIBLE_DEVICES": "7", "SSH_AUTH_SOCK": "/nowhere"}
    job = head("launch", "-H", "a,b", "python", script, *words, env=variables | private)
    job.wait_for("}]\n", 2)
    folder, arguments, environment = json.loads(job.lines(1)[0])
    assert (folder, arguments) == (str(jobs.folder), words)
    assert variables.items() <= environment.items()
    assert not private.keys() & environment.keys()
    assert (environment["MASTER_ADDR"], environment["GLOO_SOCKET_IFNAME"]) == (
        ADDRESSES["a"],
        "ens5",
    )
    for pid in lab.processes("head") | lab.processes("b"):
        with contextlib.suppress(psutil.NoSuchProcess):
            assert "secret" not in " ".join(psutil.Process(pid).cmdline())
    job.process.terminate()
    job.wait()
    assert not list(jobs.folder.glob("hacked")) + list(lab.folder.glob("hacked"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_signals_reach_every_host_and_nothing_is_left(head, lab, jobs, number):
    job = head("launch", "-H", "a,b", "--grace-period", "0.5", "python", jobs.script(STUBBORN))
    job.wait_for("ready", 2)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for("got SIGUSR1", 2)
    job.process.send_signal(number)
    if number == signal.SIGINT:
        assert job.wait() == 130
        assert job.lines(0) == job.lines(1) == ["ready", "got SIGUSR1", "got SIGINT"]
    lab.wait_until_clean()


def test_a_host_that_dies_is_named(head, lab, jobs):
    source = "sh.init()\nprint('ready')\nwhile True: sh.allreduce(np.ones(10**6))"
    job = head("launch", "-H", "a,b", "python", jobs.script(source))
    job.wait_for("ready", 2)
    job.worker(1).parent().kill()
    assert job.wait() == 1
    assert "b: ssh exited with status 137" in job.stderr


def test_a_plain_torch_distributed_script(head, jobs):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        print(total.item())
        dist.destroy_process_group()
    """
    job = head("launch", "-H", "a,b", "python", jobs.script(source)).succeed()
    assert job.lines(1) == ["2.0"]


def test_run_needs_no_shared_files(head, jobs):
    source = """
        import shoal, socket
        blob = os.urandom(3_000_000)
        results = shoal.run(lambda: (socket.gethostname(), blob), num_proc=2, hosts="a:1,b:1")
        assert results == [("a", blob), ("b", blob)]
    """
    # The caller's temporary folder exists only in its own mount namespace.
    (jobs.folder / "private").mkdir()
    shell = 'mount -t tmpfs tmpfs private && TMPDIR=$PWD/private exec python "$0"'
    head("sh", "-c", shell, jobs.script(source)).succeed()


def test_the_doctor_measures_sound_hosts_and_gives_a_fix_for_the_others(head, lab):
    with lab.shaped("a", "100mbit"):
        job = head("shoal", "doctor", "-H", "a,b,locked,bare,nowhere")
        assert job.wait(150) == 1
    assert job.stdout.count(f"torch {importlib.metadata.version('torch')}") == 2
    assert 0 < int(re.search(r"a to b: (\d+) MB/s", job.stdout)[1]) <= 16
    fixes = re.findall("fix: (.*)", job.stdout)
    assert [fix.split()[:2] for fix in fixes] == [
        ["install", "your"],
        ["install", "Shoal"],
        ["check", "the"],
    ]
