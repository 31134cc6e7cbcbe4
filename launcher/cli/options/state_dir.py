"""Checks `--state-dir` before anything starts."""

import argparse
import os
import secrets
from collections.abc import Mapping

import msgspec

from shoal.launcher.cli.options.elastic_flags import shared_keys
from shoal.launcher.cli.options.notices import say
from shoal.launcher.jobs import key_file
from shoal.runtime.base.settings import Settings, read_settings


def storage_variables(
    environment: Mapping[str, str], arguments: argparse.Namespace
) -> dict[str, str]:
    """What the job's processes need to find its snapshots. Raises ValueError."""
    settings = read_settings(environment)
    if not (location := settings.state_dir):
        return {}
    is_path = "://" not in location
    location = os.path.abspath(os.path.expanduser(location)) if is_path else location
    keys = shared_keys(arguments)
    job = _id_from_key(keys[0][0]) if keys else secrets.token_hex(8)
    if is_path and (arguments.hosts or arguments.hostfile or arguments.host_discovery_script):
        _check_shape(location)  # It may exist only on the hosts, each of which checks it.
    else:
        settings = msgspec.structs.replace(settings, state_dir=location, job_id=job)
        _check_storage(settings, must_be_free=not keys)
    return {"SHOAL_STATE_DIR": location, "SHOAL_JOB_ID": job}


def _check_storage(settings: Settings, must_be_free: bool) -> None:
    from shoal.runtime.storage.directory import Directory

    directory = Directory(settings, say)
    try:
        directory.check()
        if must_be_free:
            directory.wait_until_free()
    except OSError as error:
        raise ValueError(str(error)) from None


def _check_shape(path: str) -> None:
    try:
        os.stat(f"{path}/")
    except (FileNotFoundError, PermissionError):
        pass
    except OSError as error:
        raise ValueError(f"cannot use --state-dir {path}: {error.strerror}") from None


def _id_from_key(public_key: bytes) -> str:
    from shoal.runtime.storage.claim import FROM_KEY

    return FROM_KEY + key_file.fingerprint(public_key)
