"""What an adapter tells the user. Every rank may call these, and the user hears each once."""

import functools

from shoal._collectives import session
from shoal.runtime.protocol.stdio import Notice


def announce(framework: str) -> None:
    gain = "goes on through faults" if session.is_elastic() else "saves to --state-dir"
    _say(f"attached to {framework}, so training {gain}; --no-attach turns this off")


def decline(framework: str, reason: str) -> None:
    loss = "a fault restarts every worker" if session.is_elastic() else "--state-dir is not used"
    _say(f"not attached to {framework}, since {reason}; so {loss}")


@functools.cache
def _say(text: str) -> None:
    session.init()
    if session.rank() == 0 and not session.is_late():
        session.commits().tell(Notice(text))
