"""The least that the link allows: plain objects, with no checksum, index or commit."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from stores import servers

from bench.gang import Gang
from bench.suite import Contender, seconds_each
from bench.suites.checkpoints.workload import HOSTS, Cut, Workload
from bench.suites.distant import ROUND_TRIPS
from bench.suites.distant.trials import Pair, new_url

CONNECTIONS = 16  # for each process, as podslice has


class _Client:
    def __init__(self, url: str) -> None:
        scheme, _, _, self._folder = url.split("/")
        endpoint = os.environ["AWS_ENDPOINT_URL" if scheme == "s3:" else "STORAGE_EMULATOR_HOST"]
        self._port = int(endpoint.rpartition(":")[2])
        self._s3 = scheme == "s3:" and servers.s3_client(
            self._port,
            max_pool_connections=CONNECTIONS,
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )

    def put(self, name: str, content: bytes) -> None:
        if self._s3:
            self._s3.put_object(Bucket=servers.BUCKET, Key=f"{self._folder}/{name}", Body=content)
        else:
            path = f"/upload/storage/v1/b/{servers.BUCKET}/o?uploadType=media"
            servers.gcs_request(self._port, "POST", f"{path}&name={self._folder}/{name}", content)

    def get(self, name: str) -> Any:
        if self._s3:
            answer = self._s3.get_object(Bucket=servers.BUCKET, Key=f"{self._folder}/{name}")
            return answer["Body"].read()
        path = f"/storage/v1/b/{servers.BUCKET}/o/{self._folder}%2F{name}?alt=media"
        return servers.gcs_request(self._port, "GET", path)


class _Process:
    """Moves its share of the bytes as one object for each connection."""

    def __init__(self, rank: int, workload: Workload, url: str) -> None:
        content, self._client = workload.source.read_bytes(), _Client(url)
        step = -(-len(content) // (HOSTS * CONNECTIONS))
        numbers = range(rank * CONNECTIONS, (rank + 1) * CONNECTIONS)
        self._objects = {str(n): content[n * step : (n + 1) * step] for n in numbers}
        self._pool, self._fetched = ThreadPoolExecutor(CONNECTIONS), list[bytes]()

    def save(self) -> None:
        list(self._pool.map(self._client.put, self._objects, self._objects.values()))

    def before_restore(self, cut: Cut) -> None:
        self._fetched = []

    def restore(self) -> None:
        self._fetched = list(self._pool.map(self._client.get, self._objects))

    def is_right(self) -> bool:
        return self._fetched == list(self._objects.values())


class Transfer(Pair):
    def start(self) -> Gang:
        return Gang(_Process, HOSTS, self.inputs, self.url)

    def check(self) -> None:
        if not all(self.gang.call("is_right")):
            raise ValueError("other bytes came back")


class RoundTrips(Contender):
    def __init__(self, inputs: None, folder: Path) -> None:
        super().__init__(inputs, folder)
        self._client = _Client(new_url())
        self._client.put("small", b"x")

    def time_save(self) -> float:
        return ROUND_TRIPS * seconds_each(partial(self._client.get, "small"), ROUND_TRIPS)
