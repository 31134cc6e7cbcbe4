"""What an adapter tells the user. Every rank may call these, and the user hears each once."""

import functools
import importlib.metadata

from shoal._collectives import session
from shoal.runtime.protocol.stdio import Notice

_has_decided = False


def announce(framework: str) -> None:
    gain = "goes on through faults" if session.is_elastic() else "saves to --state-dir"
    _decide(f"attached to {framework}, so training {gain}; --no-attach turns this off")


def decline(framework: str, reason: str) -> None:
    loss = "a fault restarts every worker" if session.is_elastic() else "--state-dir is not used"
    _decide(f"not attached to {framework}, since {reason}; so {loss}")


def has_decided() -> bool:
    return _has_decided


def untested(package: str, release: str) -> str:
    """The reason to decline, unless that release or a patch of it is installed."""
    found = importlib.metadata.version(package)
    is_tested = found.startswith(f"{release}.")
    return "" if is_tested else f"{package} is {found}, and only {release} has been tested"


@functools.cache
def say(text: str) -> None:
    session.init()
    if session.rank() == 0 and not session.is_late():
        session.commits().tell(Notice(text))


def _decide(text: str) -> None:
    global _has_decided
    _has_decided = True
    say(text)
