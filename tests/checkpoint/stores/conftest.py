"""An S3 server on loopback: SeaweedFS, or moto's where `weed` is not on the PATH."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import botocore.config
import botocore.exceptions
import botocore.session
import pytest

from cluster.storage import buckets

KEY, SECRET = "dummy-key", "dummy-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def seaweed_command(folder, port, others):
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    user["actions"] = ["Admin", "Read", "Write", "List"]
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = ["s3.port.grpc"]
    names += [
        f"{role}.port{end}" for role in ("master", "volume", "filer") for end in ("", ".grpc")
    ]
    return [
        *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-s3.port.iceberg=0", f"-s3.port={port}"),
        *(
            "-master.raftHashicorp",
            "-master.electionTimeout=200ms",
            "-master.heartbeatInterval=100ms",
        ),
        *("-master.volumeSizeLimitMB=2048", "-volume.max=32", "-volume.minFreeSpace=0"),
        *(f"-{name}={number}" for name, number in zip(names, others, strict=True)),
    ]


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    folder, (port, *others) = tmp_path_factory.mktemp("s3"), free_ports(8)
    is_real = shutil.which("weed") is not None
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
    with open(folder / "log", "w") as log, pytest.MonkeyPatch.context() as patch:
        use(patch, env)
        server = subprocess.Popen(
            seaweed_command(folder, port, others) if is_real else command,
            stdout=log,
            stderr=log,
            cwd=folder,
        )
        client = botocore.session.Session().create_client(
            "s3", config=botocore.config.Config(retries={"total_max_attempts": 1})
        )
    try:
        deadline = time.monotonic() + 60
        while True:
            with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                client.create_bucket(Bucket="tests")
                break
            assert server.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.1)
        if is_real:
            add_volume(master_port=others[1])
        yield SimpleNamespace(env=env, port=port, client=client, is_real=is_real)
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder, ignore_errors=True)


def add_volume(master_port):
    """Left to itself, a new SeaweedFS keeps the first write waiting for 10 s or more."""
    with closing(http.client.HTTPConnection("127.0.0.1", master_port, timeout=1)) as master:
        master.request("GET", "/vol/grow?collection=tests&count=1")
        with suppress(TimeoutError):
            master.getresponse()


def use(monkeypatch, env):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)


class Folder:
    """A folder of one test's own, seen through a client that is not ours."""

    def __init__(self, server):
        self.env, self.is_real, self._client = server.env, server.is_real, server.client
        self._start = f"{uuid.uuid4().hex}/"
        self.url = f"s3://tests/{self._start[:-1]}"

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


@pytest.fixture
def s3(s3_server, monkeypatch):
    use(monkeypatch, s3_server.env)
    monkeypatch.setattr(buckets, "FIRST_PAUSE_SECONDS", 0.001)
    return Folder(s3_server)


class Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = SimpleNamespace(
            method=self.command, path=self.path, headers=self.headers, size=len(self.body)
        )
        self.server.requests.append(request)
        fault = self.server.fault(request)
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")], b"")
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        upstream.request(self.command, self.path, self.body, headers)
        reply = upstream.getresponse()
        body = reply.read()
        upstream.close()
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


@pytest.fixture(scope="session")
def forwarding_server(s3_server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as server:
        server.upstream = s3_server.port
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def proxy(s3, forwarding_server, monkeypatch):
    """Stands before the server. It notes `requests`, and does to each what `fault` returns."""
    forwarding_server.requests, forwarding_server.fault = [], lambda request: None
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{forwarding_server.server_port}")
    return forwarding_server
