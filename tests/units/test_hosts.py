import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.launcher.hosts.lists import Host, parse_host_list, place_ranks, read_hostfile
from shoal.launcher.hosts.slurm import read_gpus
from shoal.runtime.base.slurm import expand_counts, expand_hosts


def placed(hosts, ranks):
    return [(host.name, count) for host, count in place_ranks(hosts, ranks)]


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb slots=3",
        b"a:2\nb:3\n",
        b"\xef\xbb\xbf# caf\xe9\r\n\r\n\ta\tslots = 2 max_slots=8 # x\r\nb  max-slots=3\r\n",
        "a : 2\rb\xa0SLOTS=3\r".encode("utf-16"),
        b"a\nb\na\nb\nb\n",
        b"a:1 ifhn=a-ib binding=user:0,2\nb 3\nA slots=1\nc slots=0\n",
    ],
)
def test_hostfiles_as_people_write_them(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert placed(read_hostfile(str(tmp_path / "hosts")), None) == [("a", 2), ("b", 3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a slots=two", "'two' is not a slot count"),
        ("a slots=-1", "'-1' is not a slot count"),
        ("a:2 slots=3", "given twice"),
        ("a b", "cannot read 'b'"),
        ("a slotz=2", "cannot read 'slotz=2'"),
        ("-oProxyCommand=x", "is not a host name"),
        ("$(reboot):2", "is not a host name"),
        ("-l@a", "is not a user name"),
        ("fe80::1%$(x)", "is not a host name"),
        ("1:2:3:4:5:6:7:8:2", r"\[address\]:slots"),
        ("a:1,b:1", "has a comma; put each host on a line of its own"),
        ("a:1, b:1", "has a comma"),
        ("a:1 b:1", "put each host on a line of its own"),
        ("a:1;b:1", "is not a host name or address$"),
        ("node:22:4", "is not a host name or address$"),
    ],
)
def test_a_bad_line_is_refused_by_number(tmp_path, line, message):
    (tmp_path / "hosts").write_text(f"# first\nfine\n{line}\n")
    with pytest.raises(ValueError, match=f"hosts, line 3: .*{message}"):
        read_hostfile(str(tmp_path / "hosts"))


def test_host_lists():
    assert parse_host_list("a:2, me@b.org:4 [::1]:3,fe80::1%eth0,") == [
        Host("a", 2),
        Host("b.org", 4, "me"),
        Host("::1", 3),
        Host("fe80::1%eth0"),
    ]
    with pytest.raises(ValueError, match="names no host"):
        parse_host_list(" , ")


def test_ranks_fill_hosts_in_order_and_bare_names_share_the_rest():
    assert placed(parse_host_list("a:2,b:4,c:1"), 3) == [("a", 2), ("b", 1)]
    assert placed(parse_host_list("a,b:2,c"), 7) == [("a", 3), ("b", 2), ("c", 2)]
    with pytest.raises(ValueError, match="-np is 7, but the hosts have only 6 slots"):
        place_ranks(parse_host_list("a:2,b:4"), 7)


@given(st.text("ab:@[]=,%-1 \t;$"), st.integers(1, 9))
def test_any_text_gives_safe_hosts_or_a_value_error(text, ranks):
    with contextlib.suppress(ValueError):
        hosts = place_ranks(parse_host_list(text), ranks)
        assert sum(count for _, count in hosts) == ranks
        for host, _ in hosts:
            assert not host.name.startswith("-")
            assert not set(host.name + (host.user or "")) & set(" \t;$=")


def test_slurm_lists():
    hosts = ["g08", "g09", "g10", "g3", "x", "r1n1", "r1n2", "r2n1", "r2n2"]
    assert expand_hosts("g[08-10,3],x,r[1-2]n[1-2]") == hosts
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


def test_gpus_of_several_types_among_other_resources():
    gpus = read_gpus(
        "JobId=7 NumNodes=4 JOB_GRES=gpu:9"
        "   Nodes=n[1-2] CPU_IDs=0-3,8 Mem=9 GRES=gpu:a100:2(IDX:0,3),gpu:3g.20gb:1(IDX:4),nic:1"
        "   Nodes=n3 CPU_IDs=0 Mem=0 GRES=mps:100(IDX:0),gpu:3(IDX:0-2)"
        "   Nodes=n4 CPU_IDs=0 Mem=0 GRES= MinCPUsNode=1 TresPerTask=cpu=4,gres/gpu=1"
    )
    assert [gpus.to_ask_for(f"n{number}") for number in (1, 2, 3, 4)] == [3, 3, 3, 0]
