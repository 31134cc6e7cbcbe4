"""S3, in many requests at once. s3fs finds the credentials and the server, as users expect."""

import asyncio
import collections
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from botocore.exceptions import ClientError, NoCredentialsError, PartialCredentialsError

from shoal.runtime.storage.files import PIECE_BYTES, Progress, Storage, reason_for

# One connection carries under 100 MB/s. This many pieces' worth of memory is under way at once.
_AT_ONCE = 16
_MAX_PARTS = 10_000
# A try has this many seconds, and then a pause. Both double, so that a slow link gets through.
_SMALL_LIMIT, _BULK_LIMIT, _PAUSE = 4.0, 30.0, 0.1
_SMALL_TRIES, _BULK_TRIES = 4, 7
# This note has the id of a file's upload, so that whoever prunes can abort that of a dead writer.
# Listing uploads would take a right over the whole bucket.
_UPLOAD = ".upload"

_Reply = dict[str, Any]


class S3Storage(Storage):
    def __init__(self, location: str) -> None:
        super().__init__(location, skip_instance_cache=True)
        self.files.retries = 1
        self.files.config_kwargs = {
            "max_pool_connections": 3 * _AT_ONCE,
            "retries": {"total_max_attempts": 1},
            # As over HTTPS. It would hash everything twice, and each part has a checksum anyway.
            "s3": {"payload_signing_enabled": False},
        } | self.files.config_kwargs

    def names(self, folder: str) -> list[str]:
        return self._list(f"{folder.rstrip('/')}/")

    def size(self, path: str) -> int:
        return int(self._look_up("head_object", path)["ContentLength"])

    def modified(self, path: str) -> float:
        return float(self._look_up("head_object", path)["LastModified"].timestamp())

    def remove(self, path: str) -> None:
        self._start("delete_object", path).result()

    def remove_folder(self, folder: str) -> None:
        paths = [f"{folder}/{name}" for name in self.names(folder)]
        for note in (path for path in paths if path.endswith(_UPLOAD)):
            self._abort_upload(note.removesuffix(_UPLOAD))
        list(_in_order(self._start("delete_object", path) for path in paths))

    def read_note(self, path: str) -> bytes:
        return bytes(self._look_up("get_object", path)["Body"])

    def write_note(self, path: str, data: bytes) -> None:
        self._start("put_object", path, Body=data).result()

    def _read(self, path: str, size: int) -> Generator[bytes, None, None]:
        spans = (f"bytes={at}-{at + PIECE_BYTES - 1}" for at in range(0, size, PIECE_BYTES))
        requests = (self._start("get_object", path, is_bulk=True, Range=span) for span in spans)
        with contextlib.closing(_in_order(requests)) as replies:
            yield from (reply["Body"] for reply in replies)

    def _write(self, path: str, pieces: Iterator[bytes], progress: Progress) -> None:
        part_bytes = PIECE_BYTES * (1 + progress.total // (PIECE_BYTES * (_MAX_PARTS - 100)))
        parts = _cut(pieces, part_bytes)
        if len(first := next(parts, b"")) < part_bytes:
            self._start("put_object", path, is_bulk=True, Body=first).result()
            progress.done += len(first)
            return
        self._abort_upload(path)  # That of an earlier try, if the server was out of reach then.
        upload = self._start("create_multipart_upload", path).result()["UploadId"]
        try:
            self.write_note(path + _UPLOAD, upload.encode())
            at_once = max(2, _AT_ONCE * PIECE_BYTES // part_bytes)
            sent = self._send(path, upload, itertools.chain([first], parts), at_once, progress)
            whole = {"UploadId": upload, "MultipartUpload": {"Parts": sent}}
            self._start("complete_multipart_upload", path, is_bulk=True, **whole).result()
        except BaseException:
            with contextlib.suppress(OSError):
                self._start("abort_multipart_upload", path, UploadId=upload).result()
            raise
        self.remove(path + _UPLOAD)

    def _send(
        self, path: str, upload: str, parts: Iterable[bytes], at_once: int, progress: Progress
    ) -> list[_Reply]:
        under_way: dict[Future[_Reply], tuple[int, int]] = {}
        sent: dict[int, _Reply] = {}

        def wait_until_at_most(count: int) -> None:
            while len(under_way) > count:
                for request in wait(under_way, return_when=FIRST_COMPLETED).done:
                    number, size = under_way.pop(request)
                    sent[number] = {"PartNumber": number, "ETag": request.result()["ETag"]}
                    progress.done += size

        try:
            for number, part in enumerate(parts, 1):
                request = self._start(
                    "upload_part", path, is_bulk=True, UploadId=upload, PartNumber=number, Body=part
                )
                under_way[request] = number, len(part)
                wait_until_at_most(at_once - 1)
            wait_until_at_most(0)
        finally:
            for request in under_way:
                request.cancel()
        return [sent[number] for number in sorted(sent)]

    def _abort_upload(self, path: str) -> None:
        # A role may lack the right to abort, and must still be able to prune.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            upload = self.read_note(path + _UPLOAD).decode()
            self._start("abort_multipart_upload", path, UploadId=upload).result()

    def _list(self, start: str) -> list[str]:
        """The names of the files and folders whose paths begin so."""
        bucket, _, prefix = start.partition("/")
        found, options = [], {"Prefix": prefix, "Delimiter": "/"}
        while True:
            page = self._start("list_objects_v2", bucket, **options).result()
            found += [each["Key"] for each in page.get("Contents", ()) if each["Key"][-1] != "/"]
            found += [each["Prefix"][:-1] for each in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return [key.rpartition("/")[2] for key in found]
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _look_up(self, method: str, path: str) -> _Reply:
        try:
            return self._start(method, path).result()
        except PermissionError:
            # Only a role that may list the whole bucket is told that a file is missing.
            if path.rpartition("/")[2] in self._list(path):
                raise
            raise FileNotFoundError(f"{path} is missing") from None

    def _start(
        self, method: str, path: str, is_bulk: Any = False, **options: Any
    ) -> Future[_Reply]:
        bucket, _, key = path.partition("/")
        options |= {"Bucket": bucket} | ({"Key": key} if key else {})
        limit, tries = (_BULK_LIMIT, _BULK_TRIES) if is_bulk else (_SMALL_LIMIT, _SMALL_TRIES)
        request = self._request(method, options, limit, tries)
        return asyncio.run_coroutine_threadsafe(request, self.files.loop)

    async def _request(self, method: str, options: _Reply, limit: float, tries: int) -> _Reply:
        for attempt in range(tries):
            await asyncio.sleep(_PAUSE * (2**attempt - 1))
            try:
                async with asyncio.timeout(limit * 2**attempt):
                    reply: _Reply = await self.files._call_s3(method, **options)
                    if "Body" in reply:
                        async with (stream := reply["Body"]):
                            reply["Body"] = await stream.read()
                    return reply
            except Exception as error:  # Three libraries' worth of kinds.
                problem = _plain_error(error, options["Bucket"])
            if not isinstance(problem, ConnectionError):
                break
        raise problem


def _plain_error(error: Exception, bucket: str) -> OSError:
    """A ConnectionError is worth another try."""
    if isinstance(error, NoCredentialsError | PartialCredentialsError):
        return PermissionError(
            f"{error}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the machine a role"
        )
    if isinstance(refusal := error.__cause__, ClientError) and isinstance(error, OSError):
        code = refusal.response["Error"].get("Code")
        status = refusal.response["ResponseMetadata"].get("HTTPStatusCode", 500)
        if code == "NoSuchBucket":
            return NotADirectoryError(f"the bucket {bucket} does not exist")
        if status < 500 and status not in (408, 429) and code != "RequestTimeout":
            return error
    return ConnectionError(
        "the server does not answer" if type(error) is TimeoutError else reason_for(error)
    )


def _in_order(requests: Iterator[Future[_Reply]]) -> Generator[_Reply, None, None]:
    under_way = collections.deque(itertools.islice(requests, _AT_ONCE))
    try:
        while under_way:
            reply = under_way.popleft().result()
            under_way.extend(itertools.islice(requests, 1))
            yield reply
    finally:
        for request in under_way:
            request.cancel()


def _cut(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Into parts of one size, but for the last. Some servers insist on that."""
    held: list[memoryview] = []
    room = size
    for piece in pieces:
        rest = memoryview(piece)
        while len(rest) >= room:
            yield b"".join([*held, rest[:room]])
            held, rest, room = [], rest[room:], size
        held.append(rest)
        room -= len(rest)
    if room < size:
        yield b"".join(held)
