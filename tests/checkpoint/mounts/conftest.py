"""Mounts a bucket of a server on loopback with the real gcsfuse, where that can be done."""

import http.client
import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.parse import quote

import pytest

from cluster.storage import mounts

CACHE_FOR_EVER = [
    f"--{cache}-ttl-secs=-1"
    for cache in ("metadata-cache", "metadata-cache-negative", "kernel-list-cache")
]


@pytest.fixture(scope="session")
def gcsfuse_port():
    if not all(map(shutil.which, ("gcsfuse", "fusermount3"))):
        pytest.skip("needs gcsfuse and fusermount3 on the PATH")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/fuse")
    command = [sys.executable, "-P", Path(__file__).with_name("gcs_server.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


class Bucket:
    """Each of its mounts has caches and locks of its own, as a node's does."""

    def __init__(self, port, folder, cleanup):
        self.name, self._port, self._folder, self._cleanup = uuid.uuid4().hex, port, folder, cleanup
        self.daemons = {}  # by mount point

    def mount(self, *options):
        (point := self._folder / f"node {uuid.uuid4().hex[:8]}").mkdir()
        log = self.log_of(point)
        command = [
            *("gcsfuse", "--foreground", "--anonymous-access", "--enable-hns=false"),
            *("--disable-autoconfig", "--machine-type=test"),  # or it would ask a metadata server
            f"--custom-endpoint=http://127.0.0.1:{self._port}/storage/v1/",
            *("--log-severity=trace", "--log-format=text", *CACHE_FOR_EVER, *options),
        ]
        env = {"PATH": os.environ["PATH"], "HOME": str(self._folder)}
        with open(log, "w") as output:
            daemon = subprocess.Popen(
                [*command, self.name, point], stdout=output, stderr=output, env=env
            )
        self.daemons[point] = daemon
        self._cleanup.callback(daemon.wait)
        self._cleanup.callback(daemon.kill)
        self._cleanup.callback(subprocess.run, ["fusermount3", "-uzq", point], timeout=60)
        deadline = time.monotonic() + 60
        while not point.is_mount():
            if daemon.poll() is not None and "fusermount" in log.read_text():
                pytest.skip(f"mounting is refused here: {log.read_text()[-300:]}")
            assert daemon.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        assert mounts.mount_of(str(point)).url_of(str(point)) == f"gs://{self.name}"
        return point

    def log_of(self, point):
        return point.with_suffix(".log")

    def names(self):
        listed = json.loads(self._request("GET", ""))
        return [each["name"] for each in listed["items"] if not each["name"].endswith("/")]

    def put(self, name, content):
        self._request("POST", f"?uploadType=media&name={quote(name)}", content)

    def delete(self, name):
        self._request("DELETE", f"/{quote(name, safe='')}")

    def _request(self, method, rest, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)) as connection:
            connection.request(method, f"/storage/v1/b/{self.name}/o{rest}", body)
            answer = connection.getresponse()
            assert answer.status == 200
            return answer.read()


@pytest.fixture
def bucket(gcsfuse_port, tmp_path):
    with ExitStack() as cleanup:
        yield Bucket(gcsfuse_port, tmp_path, cleanup)
