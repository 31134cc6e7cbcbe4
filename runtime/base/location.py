"""The text that names a state directory."""

import re

_BUCKETS = "s3|s3a|gs|gcs|abfs|abfss|az|oss|oci"
_IN_BUCKET = re.compile(rf"(^|::)({_BUCKETS})://")
# As typed, or as pathlib leaves a URL.
_MISTYPED = re.compile(
    rf"[a-z][a-z0-9+]*:[/\\]|({_BUCKETS})(:|//|;/)|.*/({_BUCKETS}):/", re.IGNORECASE
)
# What a URL has before its host, and after its path.
_SECRETS = re.compile(r"(?<=://)[^/]*:[^/]*@|\?.*")


def checked_location(text: str) -> str:
    """Raises ValueError for what cannot have been meant."""
    if not (text := text.strip()):
        raise ValueError("it is empty; is a shell variable unset?")
    scheme, is_url, rest = text.partition("://")
    if not is_url and _MISTYPED.match(text):
        raise ValueError(f"{text!r} is not a URL, which begins as s3://BUCKET/ does")
    if is_url and scheme in ("http", "https"):
        raise ValueError("give s3://BUCKET/PREFIX, with the server's address in AWS_ENDPOINT_URL")
    if is_in_bucket(text) and not rest.partition("/")[0]:
        raise ValueError(f"{text!r} names no bucket; is a shell variable unset?")
    return text


def is_in_bucket(location: str) -> bool:
    return bool(_IN_BUCKET.search(location))


def without_secrets(location: str) -> str:
    return _SECRETS.sub("", location) if "://" in location else location
