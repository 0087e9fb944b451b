"""S3 and its look-alikes. s3fs brings the settings and the session; the requests are our own."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from botocore import exceptions
from botocore.utils import determine_content_length
from fsspec import config
from fsspec.asyn import sync
from s3fs import S3FileSystem

from cluster.core import errors
from cluster.storage import buckets
from cluster.storage.buckets import ABSENT, CLEANUP_ATTEMPTS, Stat, StoreFailure, retried, split_url
from cluster.storage.parts import Part

_STAMP = "podslice-write"  # metadata that tells a write of ours from another's
_DIRECTORY_BUCKET = "--x-s3"  # how the names of those end
_SMALL_PUT_BYTES = 64 << 10
_BY_CODE = {
    "NoSuchBucket": buckets.NO_BUCKET,
    "NoSuchUpload": StoreFailure(
        errors.AlreadyExistsError, "the upload was aborted, so save again"
    ),
    "InvalidRange": buckets.PAST_THE_END,
    "KeyTooLongError": StoreFailure(errors.InvalidArgumentError, "use a shorter path"),
    **dict.fromkeys(["InvalidAccessKeyId", "ExpiredToken", "InvalidToken"], buckets.NO_RIGHT),
    **dict.fromkeys(["QuotaExceeded", "EntityTooLarge", "XMinioStorageFull"], buckets.NO_SPACE),
    **dict.fromkeys(
        ["RequestTimeout", "IncompleteBody", "BadDigest", "InternalError", "SlowDown"],
        buckets.UNREACHABLE,
    ),
    **dict.fromkeys(["ConditionalRequestConflict", "OperationAborted"], buckets.UNREACHABLE),
}
_BY_CLASS: list[tuple[Any, StoreFailure]] = [
    (exceptions.ParamValidationError, StoreFailure(errors.InvalidArgumentError, "check the URL")),
    (
        (exceptions.NoCredentialsError, exceptions.PartialCredentialsError),
        StoreFailure(
            errors.FailedPreconditionError,
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, on every host",
        ),
    ),
    ((TimeoutError, exceptions.ReadTimeoutError), buckets.TOO_SLOW),
    ((exceptions.ProfileNotFound, ValueError, TypeError), buckets.REFUSED),
]


def _diagnose(error: Exception) -> StoreFailure:
    answer = error.__cause__ if isinstance(error.__cause__, exceptions.ClientError) else error
    if isinstance(answer, exceptions.ClientError):
        code = answer.response.get("Error", {}).get("Code")
        status = answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return _BY_CODE.get(code) or buckets.BY_STATUS.get(status, buckets.REFUSED)
    known = (failure for kind, failure in _BY_CLASS if isinstance(error, kind))
    return next(known, buckets.UNREACHABLE)


def _address(url: str) -> dict[str, str]:
    bucket, key = split_url(url)
    return {"Bucket": bucket, "Key": key}


def _listable(start: str) -> str:
    """A directory bucket lists only whole folders."""
    is_strict = split_url(start)[0].endswith(_DIRECTORY_BUCKET)
    return start.rpartition("/")[0] + "/" if is_strict else start


def _body(content: bytes | Part) -> Any:
    return content.reader() if isinstance(content, Part) else content


def _send_at_once(model: Any, params: dict[str, Any], **_: Any) -> None:
    """To ask the store whether it wants a body costs a round trip.

    Only a large put asks: if it were refused halfway, that would look like a broken connection.
    """
    body = params.get("body")
    if model.name != "PutObject" or determine_content_length(body) <= _SMALL_PUT_BYTES:
        params["headers"].pop("Expect", None)


class S3:
    def __init__(self) -> None:
        client = {
            "max_pool_connections": buckets.CONNECTIONS,
            "connect_timeout": 10,
            "read_timeout": 60,
            **config.conf.get("s3", {}).get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1},  # a hidden retry would confuse conditional writes
        }
        self._fs = S3FileSystem(
            config_kwargs=client, use_listings_cache=False, skip_instance_cache=True
        )
        self._fs.retries = 1
        self._has_bucket = False
        self._client: Any = None

    async def _exchange(self, method: str, arguments: dict[str, Any]) -> Any:
        limit = arguments.pop("limit", None)
        if (client := await self._fs.set_session()) is not self._client:
            client.meta.events.register_last("before-call.s3", _send_at_once)
            self._client = client
        answer = await self._fs._call_s3(method, **self._fs.req_kw, **arguments)
        if method != "get_object":
            return answer
        try:
            is_wanted = limit is None or answer["ContentLength"] <= limit
            return answer, await answer["Body"].read() if is_wanted else b""
        finally:
            answer["Body"].close()

    def once(self, method: str, **arguments: Any) -> Any:
        limit = buckets.REQUEST_SECONDS
        return sync(self._fs.loop, self._exchange, method, arguments, timeout=limit)

    def call(self, action: str, url: str, method: str, **arguments: Any) -> Any:
        arguments |= _address(url)
        attempts = CLEANUP_ATTEMPTS if action == "remove" else None
        return retried(action, url, lambda: self.once(method, **arguments), _diagnose, attempts)

    def _head(self, url: str) -> Any:
        try:
            return self.call("look at", url, "head_object")
        except errors.NotFoundError:
            return None

    def stat(self, url: str) -> Stat | None:
        if _address(url)["Key"] and not url.endswith("/") and (head := self._head(url)):
            return Stat(head["ContentLength"], head["ETag"])
        if not self._has_bucket:  # only a listing tells of a missing one
            self.names(url, first_only=True)
        return None

    def get(self, url: str, start: int, stop: int, version: str) -> bytes:
        span = f"bytes={start}-{stop - 1}"
        with suppress(errors.AlreadyExistsError, errors.DataLossError):
            answer, content = self.call("read", url, "get_object", Range=span, IfMatch=version)
            if answer["ETag"] == version:
                return bytes(content)
        raise buckets.replaced(url)

    def read(self, url: str, limit: int) -> bytes:
        answer, content = self.call("read", url, "get_object", limit=limit)
        buckets.check_limit(url, answer["ContentLength"], limit)
        return bytes(content)

    def put(self, url: str, content: bytes | Part, expected: str | None) -> str:
        stamp = os.urandom(16).hex()
        return self.publish(
            url,
            stamp,
            expected,
            lambda **where: self.once(
                "put_object", Body=_body(content), Metadata={_STAMP: stamp}, **where
            ),
        )

    def publish(
        self, url: str, stamp: str, expected: str | None, request: Callable[..., Any]
    ) -> str:
        where = _address(url)
        if expected is not None:
            where |= {"IfNoneMatch": "*"} if expected == ABSENT else {"IfMatch": expected}

        def own_version() -> str | None:
            head = self._head(url)
            return head["ETag"] if head and stamp in head.get("Metadata", {}).values() else None

        return buckets.published(url, lambda: request(**where)["ETag"], _diagnose, own_version)

    def start(self, url: str, expected: str | None) -> "_Multipart":
        return _Multipart(self, url, expected)

    def _list(self, url: str, method: str, **arguments: Any) -> Any:
        bucket, prefix = _address(url).values()

        def diagnose(error: Exception) -> StoreFailure:
            return buckets.NO_BUCKET if (found := _diagnose(error)) is buckets.MISSING else found

        page = retried(
            "list",
            url,
            lambda: self.once(method, Bucket=bucket, Prefix=prefix, **arguments),
            diagnose,
            CLEANUP_ATTEMPTS if method == "list_multipart_uploads" else None,
        )
        self._has_bucket = True
        return page

    def _pages(self, start: str, **options: Any) -> Iterator[Any]:
        while True:
            yield (page := self._list(start, "list_objects_v2", **options))
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def names(self, directory: str, first_only: bool = False) -> list[str]:
        folder = directory.removesuffix("/") + "/"
        skip, names = len(split_url(folder)[1]), set[str]()
        for page in self._pages(folder, Delimiter="/", MaxKeys=2 if first_only else 1000):
            keys = [entry["Key"] for entry in page.get("Contents", [])]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
            names |= {key[skip:].removesuffix("/") for key in keys} - {""}
            if first_only and names:
                break
        return sorted(names)

    def starting_with(self, start: str) -> dict[str, Stat]:
        wanted = split_url(start)[1]
        return {
            start + entry["Key"][len(wanted) :]: Stat(entry["Size"], entry["ETag"])
            for page in self._pages(_listable(start))
            for entry in page.get("Contents", [])
            if entry["Key"].startswith(wanted)
        }

    def delete(self, url: str) -> None:
        with suppress(errors.NotFoundError):
            self.call("remove", url, "delete_object")

    def drop_uploads(self, url: str) -> None:
        with suppress(errors.FailedPreconditionError, errors.UnimplementedError):  # may be denied
            for upload in self._list(_listable(url), "list_multipart_uploads").get("Uploads", []):
                if upload["Key"] == split_url(url)[1]:
                    self.abort(url, upload["UploadId"])

    def abort(self, url: str, upload: str) -> None:
        with suppress(errors.NotFoundError, errors.AlreadyExistsError):
            self.call("remove", url, "abort_multipart_upload", UploadId=upload)


class _Multipart:
    parallel = True

    def __init__(self, s3: S3, url: str, expected: str | None) -> None:
        self._s3, self._url, self._expected = s3, url, expected
        self._stamp = os.urandom(16).hex()
        self._tags: dict[int, str] = {}
        started = s3.call("write", url, "create_multipart_upload", Metadata={_STAMP: self._stamp})
        self._id = started["UploadId"]

    def send(self, number: int, part: Part) -> None:
        where = {**_address(self._url), "UploadId": self._id, "PartNumber": number}
        self._tags[number] = retried(
            "write",
            self._url,
            lambda: self._s3.once("upload_part", Body=part.reader(), **where)["ETag"],
            _diagnose,
        )

    def complete(self) -> None:
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in sorted(self._tags.items())]
        whole = {"UploadId": self._id, "MultipartUpload": {"Parts": parts}}
        self._s3.publish(
            self._url,
            self._stamp,
            self._expected,
            lambda **where: self._s3.once("complete_multipart_upload", **whole, **where),
        )

    def abort(self) -> None:
        self._s3.abort(self._url, self._id)
