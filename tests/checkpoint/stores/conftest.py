"""Object stores on loopback. A test that takes `store` runs on S3 and on GCS."""

import http.client
import json
import os
import re
import sys
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from cluster.storage import buckets

sys.path.append(str(Path(__file__).parents[3] / "scripts"))
from stores import servers

GCS_PART = re.compile(r"\.podslice-part-[0-9a-f]+-([0-9]+)$")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    with servers.gcs_server(tmp_path_factory.mktemp("gcs")) as server:
        yield server


class Folder:
    """A folder of one test's own, seen through a client that is not ours."""

    def __init__(self, server, monkeypatch):
        self.server, self.env, self.is_real = server, server.env(), server.is_atomic
        self._start = f"{uuid.uuid4().hex}/"
        self.url = f"{server.scheme}://tests/{self._start[:-1]}"
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
            monkeypatch.delenv(name)
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(buckets, "FIRST_PAUSE_SECONDS", 0.001)


class S3Folder(Folder):
    def __init__(self, server, monkeypatch, client):
        super().__init__(server, monkeypatch)
        self._client = client

    def names(self):
        listed = self._client.list_objects_v2(Bucket="tests", Prefix=self._start)
        keys = [each["Key"].removeprefix(self._start) for each in listed.get("Contents", [])]
        return sorted(key for key in keys if key and not key.endswith("/"))

    def uploads(self):
        listed = self._client.list_multipart_uploads(Bucket="tests").get("Uploads", [])
        return [each["Key"] for each in listed if each["Key"].startswith(self._start)]

    def get(self, key):
        return self._client.get_object(Bucket="tests", Key=self._start + key)["Body"].read()

    def put(self, key, content):
        self._client.put_object(Bucket="tests", Key=self._start + key, Body=content)

    def delete(self, key):
        self._client.delete_object(Bucket="tests", Key=self._start + key)


class GcsFolder(Folder):
    def names(self):
        listed = json.loads(self._request("GET", f"/storage/v1/b/tests/o?prefix={self._start}"))
        return sorted(each["name"].removeprefix(self._start) for each in listed.get("items", []))

    def uploads(self):
        return list(filter(GCS_PART.search, self.names()))

    def get(self, key):
        return self._request("GET", f"/storage/v1/b/tests/o/{self._quoted(key)}?alt=media")

    def put(self, key, content):
        path = f"/upload/storage/v1/b/tests/o?uploadType=media&name={self._quoted(key)}"
        self._request("POST", path, content)

    def delete(self, key):
        self._request("DELETE", f"/storage/v1/b/tests/o/{self._quoted(key)}")

    def new_bucket(self, start):
        servers.create_gcs_bucket(self.server.port, name := f"{start}-{uuid.uuid4().hex}")
        return f"gs://{name}"

    def _quoted(self, key):
        return quote(self._start + key, safe="")

    def _request(self, *arguments):
        return servers.gcs_request(self.server.port, *arguments)


@pytest.fixture(scope="session")
def s3_client(s3_server):
    return servers.s3_client(s3_server.port)


@pytest.fixture
def s3(s3_server, s3_client, monkeypatch):
    return S3Folder(s3_server, monkeypatch, s3_client)


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    monkeypatch.setattr("cluster.storage.gcs.REWRITE_SECONDS", 0)  # only `paced` buckets mind
    return GcsFolder(gcs_server, monkeypatch)


@pytest.fixture(params=["s3", "gcs"])
def store(request):
    return request.getfixturevalue(request.param)


def meaning(method, target):
    """What a request to either store does, to which key or start of keys, and with which part."""
    address = urlsplit(target)
    query = dict(parse_qsl(address.query, keep_blank_values=True))
    if "/storage/v1/" in address.path:
        key = unquote(address.path.partition("/o/")[2].removesuffix("/compose"))
        part = GCS_PART.search(key := key or query.get("name", ""))
        key, part = (key[: part.start()], int(part[1])) if part else (key, None)
        is_read, is_write = "alt" in query, method == "POST"
    else:
        key = unquote(address.path[1:].partition("/")[2])
        part = int(query["partNumber"]) if "partNumber" in query else None
        is_read = method == "GET" and key
        is_write = method == "PUT" or (method == "POST" and "uploadId" in query)
    if method == "GET" and not key and not address.path.endswith("/storageLayout"):
        return "list", query.get("prefix", ""), None
    actions = {"read": is_read, "write": is_write, "delete": method == "DELETE", "other": True}
    return next(filter(actions.get, actions)), key, part


class Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = SimpleNamespace(
            method=self.command, path=self.path, headers=self.headers, size=len(self.body)
        )
        request.action, request.key, request.part = meaning(self.command, self.path)
        request.answer = None
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")], b"")
        if fault == "flip a bit":
            self.body = self.body[:-100] + bytes([self.body[-100] ^ 1]) + self.body[-99:]
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        upstream.request(self.command, self.path, self.body, headers)
        reply = upstream.getresponse()
        body = reply.read()
        upstream.close()
        request.answer = reply.status
        kept = {name.lower(): value for name, value in reply.getheaders()}
        if kept.pop("transfer-encoding", None) and self.command != "HEAD":
            kept["content-length"] = str(len(body))
        kept.pop("connection", None)
        if fault == "lose the answer":
            return self.answer(500, [("Content-Length", "0")], b"")
        self.close_connection = fault == "cut the answer"
        self.answer(reply.status, kept.items(), body[:-1] if self.close_connection else body)

    def answer(self, status, headers, body):
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture(scope="session")
def forwarding_server():
    with Proxy(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def proxy(request, forwarding_server, monkeypatch):
    """Stands before the test's store. It notes `requests`, and does to each what `fault` gives."""
    name = next((each for each in ("store", "gcs") if each in request.fixturenames), "s3")
    server = request.getfixturevalue(name).server
    forwarding_server.upstream = server.port
    forwarding_server.requests, forwarding_server.fault = [], lambda request: None
    for variable, value in server.env(forwarding_server.server_port).items():
        monkeypatch.setenv(variable, value)
    return forwarding_server
