"""Host lists, in the forms of Horovod, Open MPI and MPICH."""

import ipaddress
import re
from dataclasses import dataclass, replace

from shoal.launcher.base.text_file import read_text
from shoal.runtime.base.ranks import MAX_NODES

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@-]{0,127}", re.ASCII)
_LONGEST_NAME, _LAST_PORT = 253, 65535
_SLOT_KEYS = ("slots", "slot", "cpu", "count")
_MAX_SLOT_KEYS = ("max_slots", "max-slots", "slots_max", "slots-max")
# MPICH's hints about binding and interfaces, which Shoal works out by itself.
_IGNORED_KEYS = ("binding", "ifhn")
_FORMS = "put each host on a line of its own, like 'host slots=4' or 'host:4'"


@dataclass(frozen=True)
class Host:
    """A host without `slots` shares the ranks that are left, by how often it was listed."""

    name: str
    slots: int | None = None
    user: str | None = None
    port: int | None = None
    listings: int = 1


def parse_host_list(text: str) -> list[Host]:
    """Reads the value of -H, such as "a:8,b:8"."""
    hosts = []
    for entry in _tidied(text).replace(",", " ").split():
        try:
            hosts.append(_parse_line(entry))
        except ValueError as error:
            raise ValueError(f"-H: {error}") from None
    return _with_a_slot(_merged(hosts), "-H")


def read_hostfile(path: str) -> list[Host]:
    return _with_a_slot(parse_lines(read_text(path), path), path)


def parse_endpoint(text: str, default_port: int, flag: str = "--join") -> tuple[str, int]:
    """Reads a value such as "head:29400"."""
    try:
        host = _parse_address(text.strip().removeprefix("tcp://"))
    except ValueError:
        host = None
    if host is None or host.user or not 0 < (host.slots or default_port) <= _LAST_PORT:
        raise ValueError(
            f"{flag} needs a host and perhaps a port, such as head:29400, not {text!r}"
        )
    return host.name, host.slots or default_port


def parse_lines(text: str, source: str) -> list[Host]:
    hosts = []
    for number, line in enumerate(text.split("\n"), 1):
        if content := line.partition("#")[0].strip():
            try:
                hosts.append(_parse_line(content))
            except ValueError as error:
                raise ValueError(f"{source}, line {number}: {error}") from None
    return _merged(hosts)


def place_ranks(hosts: list[Host], ranks: int | None) -> list[tuple[Host, int]]:
    """Fills the hosts in order, and returns those that get ranks. None takes every slot."""
    stated = sum(host.slots or 0 for host in hosts)
    shares = sum(host.listings for host in hosts if host.slots is None)
    left = stated + shares if ranks is None else ranks
    if left > stated and not shares:
        raise ValueError(f"-np is {left}, but the hosts have only {stated} slots")
    spare = max(0, left - stated)
    placed = []
    for host in hosts:
        count = host.slots
        if count is None:
            count = -(-spare * host.listings // shares)
            spare, shares = spare - count, shares - host.listings
        if count := min(count, left):
            placed.append((host, count))
            left -= count
    return placed


def _tidied(text: str) -> str:
    """With single spaces, and none around the colon before a number."""
    return re.sub(r" ?: ?(?=\d)", ":", " ".join(text.split()))


def _parse_line(line: str) -> Host:
    if "," in line.partition("binding=")[0]:
        raise ValueError(f"{line!r:.80} has a comma; {_FORMS}")
    first, *rest = re.sub(r" ?= ?", "=", _tidied(line)).split()
    host, maximum = _parse_address(first), None
    for word in rest:
        key, equals, value = word.partition("=") if not word.isdigit() else ("slots", "=", word)
        key = key.lower() if equals else ""
        if key in _SLOT_KEYS and host.slots is not None:
            raise ValueError(f"the slots of {host.name} are given twice")
        if key in _SLOT_KEYS:
            host = replace(host, slots=_number(value, "slot count"))
        elif key in _MAX_SLOT_KEYS:
            maximum = _number(value, "slot count")
        elif key in ("user", "username"):
            host = replace(host, user=_user(value))
        elif key == "port":
            host = replace(host, port=_number(value, "port", _LAST_PORT))
        elif key not in _IGNORED_KEYS:
            raise ValueError(f"cannot read {word!r}; {_FORMS}")
    return host if host.slots is not None else replace(host, slots=maximum)


def _parse_address(word: str) -> Host:
    user, at, address = word.rpartition("@")
    slots: str | None = None
    if bracketed := re.fullmatch(r"\[([^\]]*:[^\]]*)\](?::(.*))?", address):
        name, slots = bracketed.groups()
    elif address.count(":") == 1:
        name, slots = address.split(":")
    else:
        name = address
    if len(name) > _LONGEST_NAME:
        raise ValueError(
            f"{name[:32]!r}... is not a host name: it has over {_LONGEST_NAME} characters"
        )
    if not (_is_ipv6(name) or _NAME.fullmatch(name)):
        is_ipv6_with_slots = _is_ipv6(name.rpartition(":")[0])
        hint = "; write an IPv6 address with slots as [address]:slots" * is_ipv6_with_slots
        raise ValueError(f"{name!r} is not a host name or address{hint}")
    count = None if slots is None else _number(slots, "slot count")
    return Host(name, count, _user(user) if at else None)


def _is_ipv6(name: str) -> bool:
    try:
        scope = ipaddress.IPv6Address(name).scope_id
    except ValueError:
        return False
    return scope is None or bool(_NAME.fullmatch(scope))


def _number(text: str, what: str, most: int = 99_999) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > most:
        raise ValueError(f"{text!r} is not a {what}")
    return int(text)


def _user(text: str) -> str:
    if not _USER.fullmatch(text):
        raise ValueError(f"{text!r} is not a user name")
    return text


def _merged(hosts: list[Host]) -> list[Host]:
    """A host that is listed again adds its slots, as in the files that schedulers write."""
    merged: dict[object, Host] = {}
    for host in hosts:
        key = (host.name.lower(), host.user, host.port)
        if (earlier := merged.get(key)) is None:
            merged[key] = host
        elif earlier.slots is None and host.slots is None:
            merged[key] = replace(earlier, listings=earlier.listings + 1)
        else:
            counts = (
                each.listings if each.slots is None else each.slots for each in (earlier, host)
            )
            merged[key] = replace(earlier, slots=sum(counts))
    if len(merged) > MAX_NODES:
        raise ValueError(f"{len(merged)} hosts are listed, but a job has at most {MAX_NODES}")
    return list(merged.values())


def _with_a_slot(hosts: list[Host], source: str) -> list[Host]:
    if not any(host.slots != 0 for host in hosts):
        raise ValueError(f"{source} names no host with a slot")
    return hosts
