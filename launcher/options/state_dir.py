"""Checks `--state-dir` before anything starts."""

import argparse
import os
from collections.abc import Mapping

from shoal.runtime.control.settings import read_settings


def storage_variables(
    environment: Mapping[str, str], arguments: argparse.Namespace
) -> dict[str, str]:
    """What the job's processes need to find its snapshots. Raises ValueError."""
    if not (location := read_settings(environment).state_dir):
        return {}
    from shoal.runtime.commits.storage import Storage

    is_path = "://" not in location
    location = os.path.abspath(os.path.expanduser(location)) if is_path else location
    try:
        storage = Storage(location)
        # A path may exist only on the hosts.
        if not (
            is_path and (arguments.hosts or arguments.hostfile or arguments.host_discovery_script)
        ):
            storage.check()
    except Exception as error:  # Storage libraries raise whatever they like.
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot use --state-dir {location}: {reason}") from None
    return {"SHOAL_STATE_DIR": location}
