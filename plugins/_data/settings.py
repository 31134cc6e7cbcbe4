"""Checks a sampler's settings, and compares them with those that its state was saved with."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from shoal._collectives import session
from shoal.runtime.base.errors import MismatchError

_DESCRIPTIONS = {
    "length": "the dataset's length",
    "shards": "the number of shards",
    "checksum": "the checksum of the shards' names",
}


def require_positive(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number above zero, not {value!r}")


def report_changes(
    saved: Mapping[str, Any], now: Mapping[str, Any], binding: Collection[str], where: str
) -> None:
    """Raises if one of those in `binding` has changed, since the saved position depends on them."""
    changed = [name for name, value in now.items() if saved.get(name, value) != value]
    what = ", and ".join(
        f"{_DESCRIPTIONS.get(name, name)} was {saved[name]} and is now {now[name]}"
        for name in changed
    )
    if any(name in binding for name in changed):
        raise MismatchError(
            f"cannot resume {where}: {what}. Samples would be skipped or repeated. Undo the "
            "change, or start the epoch again by loading the state with its position set to 0"
        )
    if changed and session.rank() == 0:
        print(f"shoal: resuming {where}, but {what}", file=sys.stderr)
