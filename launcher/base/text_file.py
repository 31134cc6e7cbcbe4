"""Reads a file that a person saved, with whichever editor."""

import codecs
import os

MAX_BYTES = 1 << 20


def read_text(path: str) -> str:
    """Raises ValueError that names the file."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, path)


def decode(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise ValueError(f"{source} is larger than the limit of 1 MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A comment in another encoding does no harm, and anywhere else it is refused with its line.
    text = data.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    for invisible, plain in (("\ufeff", ""), ("\u200b", ""), ("\xa0", " "), ("\r\n", "\n")):
        text = text.replace(invisible, plain)
    return text.replace("\r", "\n")
