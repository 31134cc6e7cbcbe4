"""Runs the script that lists the available hosts."""

import asyncio
import contextlib
import os
import shlex
import signal
import tempfile
from subprocess import DEVNULL

from shoal.launcher.options import hosts, text_file
from shoal.launcher.options.hosts import Host

_NAME = "the host discovery script"


async def discover(script: str, timeout: float) -> list[Host]:
    """`script` is a file, or else a shell command. Raises ValueError that says what went wrong."""
    command = shlex.quote(os.path.abspath(script)) if os.path.isfile(script) else script
    # Files and not pipes, which something that the script leaves running would hold open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = await asyncio.create_subprocess_shell(
            command, stdin=DEVNULL, stdout=output, stderr=errors, start_new_session=True
        )
        try:
            status = await asyncio.wait_for(process.wait(), timeout)
        except TimeoutError:
            raise ValueError(f"{_NAME} took longer than {timeout:g} s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        if status:
            words = os.pread(errors.fileno(), 2048, 0).decode(errors="replace").strip()
            raise ValueError(f"{_NAME} exited with status {status}" + f": {words}" * bool(words))
        data = os.pread(output.fileno(), text_file.MAX_BYTES + 1, 0)
    source = f"the output of {_NAME}"
    return hosts.parse_lines(text_file.decode(data, source), source)
