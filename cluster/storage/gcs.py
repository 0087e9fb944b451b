"""Google Cloud Storage. gcsfs brings the credentials and the session; the requests are our own.

An object's version is its generation. One upload cannot be sent in parallel, so the parts of a
large object go up as objects of their own, NAME.podslice-part-ID-N, and are then composed.
"""

import base64
import json
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
from fastcrc.crc32 import iscsi
from fsspec.asyn import sync
from gcsfs.core import GCSFileSystem
from yarl import URL

from cluster.core import errors
from cluster.storage import buckets
from cluster.storage.buckets import ABSENT, CLEANUP_ATTEMPTS, Stat, StoreFailure, retried, split_url
from cluster.storage.parts import Part

REWRITE_SECONDS = 1.0  # GCS takes one write a second to each name
MOST_SOURCES = 32  # of one composition
_PART_TAG = ".podslice-part-"
_STAMP = "podslice-write"  # metadata that tells a write of ours from another's
_BINARY = "application/octet-stream"
_LISTED_FIELDS = "items(name,size,generation),prefixes,nextPageToken"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_ANONYMOUS = StoreFailure(
    errors.FailedPreconditionError,
    "no credentials were found, so set GOOGLE_APPLICATION_CREDENTIALS on every host, or run "
    "`gcloud auth application-default login`",
)
_NO_RIGHT = StoreFailure(
    errors.FailedPreconditionError,
    "check the credentials: saving takes roles/storage.objectAdmin on the bucket, and on a VM an "
    "access scope that allows writing",
)


class _StatusError(Exception):
    def __init__(self, code: int, body: bytes) -> None:
        try:
            reason = json.loads(body)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            reason = body.decode(errors="replace")
        super().__init__(f"{code} {reason}".strip())
        self.code = code


class Gcs:
    """One bucket."""

    def __init__(self, root: str) -> None:
        self._root, self._bucket = root, f"b/{quote(split_url(root)[0], safe='')}"
        self._has_bucket = self._takes_writes = False
        self._pacer = _Pacer()
        # An emulator wants no credentials, and the search for them would ask a metadata server.
        is_emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
        options = {"token": "anon"} if is_emulated else {}
        try:
            self._fs = GCSFileSystem(skip_instance_cache=True, **options)
        except Exception as error:
            raise _NO_RIGHT.kind(f"cannot reach {root} ({error}): {_NO_RIGHT.cure}") from None

    def diagnose(self, error: Exception) -> StoreFailure:
        code = getattr(error, "code", None)  # gcsfs gives a failed refresh of the token one too
        if code in (401, 403):
            return _ANONYMOUS if self._fs.credentials.credentials is None else _NO_RIGHT
        if isinstance(error, _StatusError):
            return buckets.BY_STATUS.get(error.code, buckets.REFUSED)
        return buckets.TOO_SLOW if isinstance(error, TimeoutError) else buckets.UNREACHABLE

    def once(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        headers: Mapping[str, str] | None = None,
        body: Iterable[bytes] | None = None,
        check: Callable[[Any], None] | None = None,
    ) -> bytes:
        """One request of the JSON API. `check` sees the answer before its body is read."""
        base = self._fs.base
        if "uploadType" in query:
            base = base.replace("/storage/v1/", "/upload/storage/v1/")
        parameters = urlencode(self._fs._get_params(query), quote_via=quote)
        address = URL(f"{base}{self._bucket}/{path}?{parameters}", encoded=True)
        sent = dict(headers or {})
        self._fs.credentials.apply(sent)

        async def exchange() -> bytes:
            session = await self._fs._set_session()
            data = None if body is None else _stream(body)
            async with session.request(
                method, address, headers=sent, data=data, timeout=_TIMEOUT
            ) as answer:
                if answer.status >= 300:
                    raise _StatusError(answer.status, await answer.read())
                if check is not None:
                    check(answer)
                return bytes(await answer.read())

        return bytes(sync(self._fs.loop, exchange, timeout=buckets.REQUEST_SECONDS))

    def describe(self, url: str) -> Any:
        """The object's resource, or None."""
        try:
            request = partial(self.once, "GET", _object(url), {})
            return json.loads(retried("look at", url, request, self.diagnose))
        except errors.NotFoundError:
            return None

    def _check_bucket(self) -> None:
        """By a listing, since the usual role may not look at the bucket itself."""
        if not self._has_bucket:
            next(self._pages(f"{self._root}/", maxResults=1))

    def stat(self, url: str) -> Stat | None:
        if split_url(url)[1] and not url.endswith("/") and (found := self.describe(url)):
            return _stat_of(found)
        self._check_bucket()
        return None

    def _download(
        self, url: str, limit: int, query: Mapping[str, str], headers: Mapping[str, str]
    ) -> bytes:
        def check(answer: Any) -> None:
            if answer.headers.get("x-goog-stored-content-encoding") == "gzip":
                raise errors.UnimplementedError(
                    f"{url} is stored gzipped, so it cannot be read in ranges: upload it plain"
                )
            buckets.check_limit(url, answer.content_length or 0, limit)

        query = {"alt": "media", **query}
        request = partial(self.once, "GET", _object(url), query, headers, check=check)
        return retried("read", url, request, self.diagnose)

    def get(self, url: str, start: int, stop: int, version: str) -> bytes:
        span = {"Range": f"bytes={start}-{stop - 1}"}
        with suppress(errors.AlreadyExistsError):
            return self._download(url, stop - start, {"ifGenerationMatch": version}, span)
        raise buckets.replaced(url)

    def read(self, url: str, limit: int) -> bytes:
        try:
            return self._download(url, limit, {}, {})
        except errors.NotFoundError:
            self._check_bucket()
            raise

    def put(self, url: str, content: bytes | Part, expected: str | None) -> str:
        def chunks() -> Iterable[bytes]:
            return content.chunks() if isinstance(content, Part) else [content]

        size, crc, stamp = 0, 0, os.urandom(16).hex()
        for chunk in chunks():
            size, crc = size + len(chunk), iscsi(chunk, crc)
        resource = {
            "name": split_url(url)[1],
            "crc32c": base64.b64encode(crc.to_bytes(4)).decode(),
            "metadata": {_STAMP: stamp},
        }
        head = (
            f"--{stamp}\r\nContent-Type: application/json\r\n\r\n{json.dumps(resource)}\r\n"
            f"--{stamp}\r\nContent-Type: {_BINARY}\r\n\r\n"
        ).encode()
        tail = f"\r\n--{stamp}--".encode()
        headers = {
            "Content-Type": f'multipart/related; boundary="{stamp}"',
            "Content-Length": str(len(head) + size + len(tail)),
        }
        query = {"uploadType": "multipart", "name": resource["name"], **_only_if(expected)}
        return self._publish(
            url,
            stamp,
            lambda: self.once("POST", "o", query, headers, chain([head], chunks(), [tail])),
        )

    def compose(self, url: str, sources: Sequence[str], expected: str | None) -> str:
        stamp = os.urandom(16).hex()
        resource = {
            "sourceObjects": [{"name": split_url(each)[1]} for each in sources],
            "destination": {"contentType": _BINARY, "metadata": {_STAMP: stamp}},
        }
        path, body = f"{_object(url)}/compose", json.dumps(resource).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        request = partial(self.once, "POST", path, _only_if(expected), headers, [body])
        return self._publish(url, stamp, request)

    def _publish(self, url: str, stamp: str, request: Callable[[], bytes]) -> str:
        def attempt() -> str:
            with self._pacer.writing(url):
                return _stat_of(json.loads(request())).version

        def own_version() -> str | None:
            found = self.describe(url)
            is_own = found and found.get("metadata", {}).get(_STAMP) == stamp
            return _stat_of(found).version if is_own else None

        self._check_writable()
        try:
            return buckets.published(url, attempt, self.diagnose, own_version)
        except errors.AlreadyExistsError:
            self._check_bucket()
            raise

    def _check_writable(self) -> None:
        if self._takes_writes:
            return
        layout, request = {}, partial(self.once, "GET", "storageLayout", {})
        with suppress(errors.NotFoundError, errors.FailedPreconditionError):  # the write will say
            layout = json.loads(retried("look at", self._root, request, self.diagnose))
        if layout.get("locationType") == "zone":
            raise errors.FailedPreconditionError(
                f"{self._root} is a zonal bucket, where a write replaces an object before it is "
                "whole: save to a regional bucket, as in gs://REGIONAL-BUCKET/runs"
            )
        self._takes_writes = True

    def start(self, url: str, expected: str | None) -> "_Composition":
        return _Composition(self, url, expected)

    def _pages(self, start: str, **query: Any) -> Iterator[Any]:
        def diagnose(error: Exception) -> StoreFailure:
            found = self.diagnose(error)
            return buckets.NO_BUCKET if found is buckets.MISSING else found

        query |= {"prefix": split_url(start)[1] or None, "fields": _LISTED_FIELDS}
        while True:
            request = partial(self.once, "GET", "o", query)
            page = json.loads(retried("list", start, request, diagnose))
            self._has_bucket = True
            yield page
            if (token := page.get("nextPageToken")) is None:
                return
            query["pageToken"] = token

    def names(self, directory: str, first_only: bool = False) -> list[str]:
        folder = directory.removesuffix("/") + "/"
        skip, names = len(split_url(folder)[1]), set[str]()
        for page in self._pages(folder, delimiter="/", maxResults=2 if first_only else 1000):
            keys = [*(item["name"] for item in page.get("items", [])), *page.get("prefixes", [])]
            names |= {key[skip:].removesuffix("/") for key in keys} - {""}
            if first_only and names:
                break
        return sorted(names)

    def starting_with(self, start: str) -> dict[str, Stat]:
        items = (item for page in self._pages(start) for item in page.get("items", []))
        return {f"{self._root}/{item['name']}": _stat_of(item) for item in items}

    def delete(self, url: str) -> None:
        with suppress(errors.NotFoundError):
            request = partial(self.once, "DELETE", _object(url), {})
            retried("remove", url, request, self.diagnose, CLEANUP_ATTEMPTS + 2)

    def drop_uploads(self, url: str) -> None:
        _each(self.delete, list(self.starting_with(url + _PART_TAG)))


class _Composition:
    parallel = True

    def __init__(self, gcs: Gcs, url: str, expected: str | None) -> None:
        self._gcs, self._url, self._expected = gcs, url, expected
        self._stem = f"{url}{_PART_TAG}{os.urandom(6).hex()}-"
        self._parts: dict[int, str] = {}
        self._joined: list[str] = []

    def send(self, number: int, part: Part) -> None:
        self._parts[number] = f"{self._stem}{number}"
        self._gcs.put(self._parts[number], part, None)

    def complete(self) -> None:
        sources = [url for _, url in sorted(self._parts.items())]
        while len(sources) > MOST_SOURCES:
            groups = {
                f"{sources[at]}+": sources[at : at + MOST_SOURCES]
                for at in range(0, len(sources), MOST_SOURCES)
            }
            self._joined += groups
            _each(partial(self._join, groups), list(groups))
            sources = list(groups)
        self._gcs.compose(self._url, sources, self._expected)
        with suppress(errors.Error):  # the object is there, whatever becomes of its parts
            self.abort()

    def _join(self, groups: Mapping[str, Sequence[str]], url: str) -> None:
        self._gcs.compose(url, groups[url], None)

    def abort(self) -> None:
        _each(self._gcs.delete, [*self._parts.values(), *self._joined])


class _Pacer:
    """Holds a write back until its name has rested. Other processes' writes meet a retried 429."""

    def __init__(self) -> None:
        self._ended: dict[str, float] = {}  # oldest first
        self._lock = threading.Lock()

    @contextmanager
    def writing(self, url: str) -> Iterator[None]:
        with self._lock:
            cutoff = time.monotonic() - REWRITE_SECONDS
            self._ended = {name: end for name, end in self._ended.items() if end > cutoff}
            pause = self._ended.get(url, cutoff) - cutoff
        time.sleep(pause)
        try:
            yield
        finally:
            with self._lock:
                self._ended[url] = time.monotonic()


def _each(work: Callable[[Any], object], items: Sequence[Any]) -> None:
    with ThreadPoolExecutor(buckets.CONNECTIONS, "podslice-upload") as pool:
        list(pool.map(work, items))


async def _stream(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk


def _only_if(expected: str | None) -> dict[str, str]:
    if expected is None:
        return {}
    return {"ifGenerationMatch": "0" if expected == ABSENT else expected}


def _object(url: str) -> str:
    return f"o/{quote(split_url(url)[1], safe='')}"


def _stat_of(resource: Mapping[str, Any]) -> Stat:
    return Stat(int(resource["size"]), str(resource["generation"]))
