"""pytest fixtures for testing programs on a local Ray.

pytest loads this file in every project that has podslice installed, so it imports nothing else
until a fixture is used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pathlib import Path

    from cluster.config import JobConfig
    from cluster.job.connection import Connection


@pytest.fixture(scope="session")
def podslice_ray() -> Iterator[Connection]:
    """One private Ray for the whole session, whatever RAY_ADDRESS says."""
    from cluster.job.connection import connect
    from cluster.job.local_ray import started_by_this_process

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

    A checkpoint directory that only the launch file names is replaced by a temporary one.
    """
    stand_ins: dict[tuple[Path, str], str] = {}

    def load(source: Any, overrides: tuple[str, ...], keys: dict[str, Any]) -> JobConfig:
        from cluster.config.loading import Draft, load_config

        if source is None or isinstance(source, dict):
            return load_config({**(source or {}), **keys}, overrides)
        draft = Draft(source, overrides)
        draft.update(keys)
        if (file := draft.directory_file) is None:
            return draft.check()
        config = draft.check(require_variables=False)
        assert config.checkpoints is not None
        # By the real directory too, so that a sweep over ${args.rate} keeps its runs apart.
        real = file, config.checkpoints.directory
        if real not in stand_ins:
            stand_ins[real] = str(tmp_path_factory.mktemp("checkpoints"))
        return load_config(config, [f"checkpoints.directory={stand_ins[real]}"])

    with ExitStack() as jobs:

        def start_job(source: Any = None, /, *overrides: str, **keys: Any) -> Any:
            from cluster.job.job import start

            config = load(source, overrides, keys)
            request.getfixturevalue("podslice_ray")
            return jobs.enter_context(start(config))

        yield start_job
