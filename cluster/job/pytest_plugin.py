"""pytest fixtures for testing programs on a local Ray.

pytest loads this file in every project that has podslice installed, so it imports nothing else
until a fixture is used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import reduce
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pathlib import Path

    from cluster.config import JobConfig
    from cluster.job.connection import Connection


@pytest.fixture(scope="session")
def podslice_ray() -> Iterator[Connection]:
    """One private Ray for the whole session, whatever RAY_ADDRESS says."""
    from cluster.core.ray_internals import started_by_this_process
    from cluster.job.connection import connect

    with connect("local") as connection:
        if not (connection.is_private or started_by_this_process()):
            pytest.fail(
                "this process has joined a running Ray cluster, and podslice's fixtures run only "
                "on a private one. Call ray.shutdown() first, or use cluster.start() directly.",
                pytrace=False,
            )
        yield connection


@pytest.fixture
def podslice_job(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., Any]]:
    """Start jobs that close when the test ends.

    podslice_job(hosts=2, devices_per_host=2)
    podslice_job("job.yaml", "args.steps=2")
    podslice_job({"hosts": 2}, mesh={"data": -1})

    A checkpoint directory or `output` that only the launch file names becomes a temporary one.
    """
    stand_ins: dict[tuple[Path, object], str] = {}

    def load(source: Any, overrides: tuple[str, ...], keys: dict[str, Any]) -> JobConfig:
        from cluster.config.document import FOLDERS
        from cluster.config.loading import Draft, load_config

        if source is None or isinstance(source, dict):
            return load_config({**(source or {}), **keys}, overrides)
        draft = Draft(source, overrides)
        draft.update(keys)
        files = {key: file for key in FOLDERS if (file := draft.file_of(key))}
        if not files:
            return draft.check()
        config, replaced = draft.check(require_variables=False), []
        for key, file in files.items():
            # By the real folder too, so that a sweep over ${args.rate} keeps its runs apart.
            real = file, reduce(getattr, map(str, key), config)
            if real not in stand_ins:
                stand_ins[real] = str(tmp_path_factory.mktemp(str(key[0])))
            replaced.append(f"{'.'.join(map(str, key))}={stand_ins[real]}")
        return load_config(config, replaced)

    with ExitStack() as jobs:

        def start_job(source: Any = None, /, *overrides: str, **keys: Any) -> Any:
            from cluster.job.job import start

            config = load(source, overrides, keys)
            request.getfixturevalue("podslice_ray")
            return jobs.enter_context(start(config))

        yield start_job
