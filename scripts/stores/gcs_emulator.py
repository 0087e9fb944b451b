"""gcp-storage-emulator, with the documented rules of GCS that it leaves out.

It adds generations as preconditions, the limit on a composition's sources, pages of listings, and
the role `storage.objectAdmin`, which may not look at a bucket.
A bucket whose name starts with `paced` takes one write a second to each name, and one whose name
starts with `zonal` says that it is zonal.
"""

import io
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.storage import Storage

_PATH = re.compile(
    r"(?:/upload|/download)?/storage/v1/b/([^/]+)(?:/([^/]+)(?:/([^/]+)(/compose)?)?)?/?"
)
_MOST_SOURCES, _PAGE = 32, 1000
_BLANK_LINE, _BINARY = re.compile(rb"\r?\n\r?\n"), "application/octet-stream"
_Answer = tuple[int, Any]


class _Memory(Storage):
    def _write_config_to_file(self) -> None:
        """It would serialize every object's metadata at each write."""

    def _bucket_soft_delete_retention_seconds(self, bucket_name: str) -> int:
        return 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    storage, lock, written = _Memory(use_memory_fs=True), threading.Lock(), dict[Any, float]()

    def serve(self) -> None:
        """One request at a time has the objects, but bytes travel outside the lock."""
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        streams, self.generation = (self.rfile, self.wfile), None
        self.rfile, self.wfile = io.BytesIO(body), (answer := io.BytesIO())
        try:
            with self.lock:
                if (own := self._by_own_rules(body)) is None:
                    server.Router(self).handle(self.command)
                else:
                    self._send(*own)
        finally:
            self.rfile, self.wfile = streams
        self.wfile.write(answer.getbuffer())

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = serve

    def _by_own_rules(self, body: bytes) -> _Answer | None:
        address = urlsplit(self.path)
        if "/moveTo/" in address.path:  # else gcsfs would retry for long before it copies
            return 400, "The emulator cannot move objects."
        if (match := _PATH.fullmatch(address.path)) is None:
            return None
        query = dict(parse_qsl(address.query))
        bucket, collection, quoted, composes = match.groups()
        if bucket not in self.storage.buckets:
            return 404, "The specified bucket does not exist."
        if collection is None:
            return 403, "The caller does not have storage.buckets.get access."
        if collection == "storageLayout":
            return 200, {"locationType": "zone" if bucket.startswith("zonal") else "region"}
        name = unquote(quoted) if quoted else query.get("name")
        if name is None:
            return self._list(bucket, query) if self.command == "GET" else None
        stored = self.storage.objects.get(bucket, {}).get(name)
        if self.command != "POST" and stored is None:
            return 404, f"No such object: {bucket}/{name}"
        self.generation = stored["generation"] if stored else "0"
        if query.get("ifGenerationMatch", self.generation) != self.generation:
            return 412, "At least one of the pre-conditions you specified did not hold."
        if self.command != "POST":
            return None
        if composes and len(json.loads(body)["sourceObjects"]) > _MOST_SOURCES:
            return 400, "The number of source components exceeds the maximum."
        if bucket.startswith("paced") and time.monotonic() < self.written.get((bucket, name), 0):
            return 429, f"The object {name} exceeded the rate limit for mutations."
        self.written[bucket, name] = time.monotonic() + 1
        return self._compose(bucket, name, json.loads(body)) if composes else None

    def _compose(self, bucket: str, name: str, asked: Any) -> _Answer:
        """The emulator's own takes seconds, in copies and an MD5 that GCS does not make."""
        names = [source["name"] for source in asked["sourceObjects"]]
        if not self.storage.objects.get(bucket, {}).keys() >= set(names):
            return 404, "A source object does not exist."
        content = b"".join([self.storage.get_file(bucket, each) for each in names])
        made = objects._make_object_resource(
            "", bucket, name, _BINARY, len(content), asked["destination"]
        )
        made |= {"crc32c": objects._crc32c(content), "md5Hash": ""}
        self.storage.create_file(bucket, name, content, made)
        return 200, made

    def _list(self, bucket: str, query: dict[str, str]) -> _Answer:
        items, folders = self.storage.get_file_list(
            bucket, query.get("prefix"), query.get("delimiter")
        )
        entries = {item["name"]: item for item in items} | dict.fromkeys(folders)
        start = max(query.get("pageToken", ""), query.get("startOffset", ""))
        names, size = sorted(n for n in entries if n >= start), int(query.get("maxResults", _PAGE))
        page: dict[str, Any] = {
            "kind": "storage#objects",
            "items": [entries[name] for name in names[:size] if entries[name]],
            "prefixes": [name for name in names[:size] if not entries[name]],
            "nextPageToken": names[size] if len(names) > size else None,
        }
        return 200, {key: value for key, value in page.items() if value}

    def _send(self, status: int, value: Any) -> None:
        value = value if status == 200 else {"error": {"code": status, "message": value}}
        content = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def end_headers(self) -> None:
        if self.command == "GET" and self.generation:
            self.send_header("x-goog-generation", self.generation)
        super().end_headers()

    def log_message(self, *_: Any) -> None:
        return


def _read_data(handler: Any, query: Any, slowly: Any = server._read_data) -> Any:
    """The emulator parses an upload as an e-mail, at a few megabytes a second."""
    if handler.headers.get_content_type() != "multipart/related":
        data = slowly(handler, query)
        return (
            b"" if data is None and query.get("uploadType") == ["media"] else data
        )  # it may be empty
    body, boundary = handler.rfile.read(), f"--{handler.headers.get_boundary()}".encode()
    second = body.index(boundary, len(boundary))
    resource, start = _BLANK_LINE.search(body), _BLANK_LINE.search(body, second)
    stop = body.rindex(b"\n" + boundary) - (b"\r" in start[0])
    meta = json.loads(body[resource.end() : second])
    return {"meta": meta, "content": body[start.end() : stop], "content-type": _BINARY}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


if __name__ == "__main__":
    server._read_data = _read_data
    _Server(("127.0.0.1", int(sys.argv[1])), _Handler).serve_forever()
