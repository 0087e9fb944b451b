"""Starts a store with a bucket named `tests`, and says how a client finds it."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import botocore.config
import botocore.exceptions
import botocore.session

BUCKET = "tests"
_KEY, _SECRET = "dummy-key", "dummy-secret"
_START_SECONDS = 60


@dataclass(frozen=True)
class Server:
    scheme: str
    port: int
    endpoint_variable: str
    settings: dict[str, str]
    is_atomic: bool = True  # whether its conditional writes are

    def env(self, port: int | None = None) -> dict[str, str]:
        """For a client that reaches it at `port`, as through a proxy."""
        endpoint = f"http://127.0.0.1:{port or self.port}"
        return {self.endpoint_variable: endpoint, "NO_PROXY": "127.0.0.1", **self.settings}


@contextmanager
def s3_server(folder: Path) -> Iterator[Server]:
    """SeaweedFS, or moto's server where `weed` is not on the PATH."""
    port, *others = _free_ports(8)
    is_seaweed = shutil.which("weed") is not None
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command, client = _seaweed(folder, port, others) if is_seaweed else moto, s3_client(port)
    with _running(command, folder, lambda: client.create_bucket(Bucket=BUCKET)):
        if is_seaweed:
            _add_volume(master_port=others[1])
        yield Server("s3", port, "AWS_ENDPOINT_URL", settings, is_seaweed)


def s3_client(port: int, **options: Any) -> Any:
    config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}, **options)
    return botocore.session.Session({"profile": (None, None, None, None)}).create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id=_KEY,
        aws_secret_access_key=_SECRET,
        config=config,
    )


@contextmanager
def gcs_server(folder: Path) -> Iterator[Server]:
    (port,) = _free_ports(1)
    command = [sys.executable, "-P", str(Path(__file__).with_name("gcs_emulator.py")), str(port)]
    with _running(command, folder, lambda: create_gcs_bucket(port, BUCKET)):
        yield Server("gs", port, "STORAGE_EMULATOR_HOST", {"NO_GCE_CHECK": "true"})


def create_gcs_bucket(port: int, name: str) -> None:
    gcs_request(port, "POST", "/storage/v1/b", json.dumps({"name": name}).encode(), "json")


def gcs_request(
    port: int, method: str, path: str, body: bytes | None = None, kind: str = "octet-stream"
) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body, {"Content-Type": f"application/{kind}"})
        answer = connection.getresponse()
        if answer.status != 200:
            raise OSError(f"{method} {path}: {answer.status} {answer.read()!r}")
        return answer.read()


@contextmanager
def _running(command: list[str], folder: Path, first_use: Callable[[], object]) -> Iterator[None]:
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            with suppress(
                OSError, botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
            ):
                first_use()
                break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.1)
        yield
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def _seaweed(folder: Path, port: int, others: list[int]) -> list[str]:
    user = {
        "name": "test",
        "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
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


def _add_volume(master_port: int) -> None:
    """Left to itself, a new SeaweedFS keeps the first write waiting for 10 s or more."""
    with closing(http.client.HTTPConnection("127.0.0.1", master_port, timeout=1)) as master:
        master.request("GET", f"/vol/grow?collection={BUCKET}&count=1")
        with suppress(TimeoutError):
            master.getresponse()
