"""Parses the values of command-line flags."""

import re
import shlex
from argparse import ArgumentTypeError

from shoal.runtime.base import machine, settings
from shoal.runtime.base.ranks import MAX_RANKS


class PerHost(int):
    """A count of this machine's devices, which every host is taken to have."""


class PerGpu(PerHost):
    """It may be zero, as on the login node of a cluster."""


def positive_integer(text: str) -> int:
    if not re.fullmatch(r"\s*\d{1,9}\s*", text) or int(text) == 0:
        raise ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def whole_number(text: str) -> int:
    if not re.fullmatch(r"\s*\d{1,9}\s*", text):
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def non_empty(text: str) -> str:
    """An unset shell variable must not pass for a flag that was left out."""
    if not text.strip():
        raise ArgumentTypeError("it is empty")
    return text


def shell_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ArgumentTypeError(f"cannot read {text!r}: {str(error).lower()}") from None


def port(text: str) -> int:
    if (number := positive_integer(text)) > 65535:
        raise ArgumentTypeError(f"{number} is not a port")
    return number


def non_negative(text: str) -> float:
    try:
        return settings.non_negative(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def process_count(text: str) -> int:
    if text.lower() == "cpu":
        return PerHost(machine.usable_cores())
    if text.lower() == "gpu":
        return PerGpu(machine.visible_gpus())
    if text.strip().isdecimal() and float(text) > MAX_RANKS:
        raise ArgumentTypeError(f"a job has at most {MAX_RANKS} ranks")
    try:
        return positive_integer(text)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"{error}, 'gpu' or 'cpu'") from None


def rank_ranges(text: str) -> list[range]:
    """Reads a list such as "0,2,8-11"."""
    ranges = []
    for item in comma_list(text):
        match = re.fullmatch(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", item)
        ranks = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not ranks:
            raise ArgumentTypeError(f"{item!r} is not a rank, or a range such as 0-3")
        ranges.append(ranks)
    return ranges


def comma_list(text: str) -> list[str]:
    if items := [item.strip() for item in text.split(",") if item.strip()]:
        return items
    raise ArgumentTypeError("the list is empty")
