"""Runs the script that lists the available hosts."""

import asyncio
import codecs
import contextlib
import os
import re
import shlex
import signal
import tempfile
from pathlib import Path
from subprocess import DEVNULL

from shoal.launcher.base import text_file
from shoal.launcher.hosts import lists
from shoal.launcher.hosts.lists import Host

_NAME = "the host discovery script"
_LONGEST_LINE = 4096


async def discover(script: str, timeout: float) -> list[Host]:
    """`script` is a file, or else a shell command. Raises ValueError that says what went wrong."""
    try:
        with contextlib.ExitStack() as copies:
            data = await _output_of(_shell_command(script, copies), timeout)
    except OSError as error:
        raise ValueError(f"cannot run {_NAME}: {error}") from None
    source = f"the output of {_NAME}"
    return lists.parse_lines(text_file.decode(data, source), source)


def _shell_command(script: str, copies: contextlib.ExitStack) -> str:
    path, _, arguments = script.partition(" ")
    if os.path.isfile(script):
        path, arguments = script, ""
    elif "/" not in path or not os.path.isfile(path := os.path.expanduser(path)):
        return script
    return f"{shlex.join(_words_to_run(os.path.abspath(path), copies))} {arguments}"


def _words_to_run(path: str, copies: contextlib.ExitStack) -> list[str]:
    """The kernel runs no script without the mode for it, or with a BOM or CR in its first line."""
    try:
        with open(path, "rb") as file:
            first = file.readline(_LONGEST_LINE)
    except OSError:
        return [path]  # A program need not be readable, and the shell says if it cannot run it.
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"{_NAME} {path} is in UTF-16; save it as UTF-8")
    line = os.fsdecode(first.removeprefix(codecs.BOM_UTF8))
    # Without that mark it may be a hostfile, whose lines must not run as commands.
    if not line.startswith("#!") and not os.access(path, os.X_OK):
        raise ValueError(f"{_NAME} {path} is not executable; run: chmod +x {path}")
    if "\0" in line:
        return [path]
    is_clean = not (first.startswith(codecs.BOM_UTF8) or line.endswith("\r\n"))
    if not line.startswith("#!"):
        return [path] if is_clean else _from_clean_copy(["/bin/sh"], path, copies)
    interpreter = line[2:].strip().split(maxsplit=1)
    # Python reads such a file as it is.
    if is_clean or re.search(r"\bpython[\d.]*(\s|$)", line):
        return [*interpreter, path]
    return _from_clean_copy(interpreter, path, copies)


def _from_clean_copy(interpreter: list[str], path: str, copies: contextlib.ExitStack) -> list[str]:
    """Only if the script still finds the files beside it: these shells can be told its name."""
    text = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if not re.search(r"[/ ](ba|da)?sh( |$)", " ".join(interpreter)) or b"BASH_SOURCE" in text:
        raise ValueError(f"{_NAME} {path} has CRLF line ends or a BOM; run: dos2unix {path}")
    copy = copies.enter_context(tempfile.NamedTemporaryFile(buffering=0))  # noqa: SIM115
    copy.write(text)
    return [*interpreter, "-c", f". {shlex.quote(copy.name)}", path]


async def _output_of(command: str, timeout: float) -> bytes:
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
        return os.pread(output.fileno(), text_file.MAX_BYTES + 1, 0)
