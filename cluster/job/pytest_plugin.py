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
def podslice_job(request: pytest.FixtureRequest) -> Iterator[Callable[..., Any]]:
    """Start jobs that close when the test ends.

    podslice_job(hosts=2, devices_per_host=2)
    podslice_job("job.yaml", "args.steps=2")
    podslice_job({"hosts": 2}, mesh={"data": -1})
    """
    with ExitStack() as jobs:

        def start_job(source: Any = None, /, *overrides: str, **keys: Any) -> Any:
            from cluster.config import load_config
            from cluster.job.job import start

            if source is None or isinstance(source, dict):
                config = load_config({**(source or {}), **keys}, overrides)
            else:
                config = load_config(source, overrides)
                # Loading a config checks it again, with the keys as given, never as text.
                config = load_config(config.model_copy(update=keys))
            request.getfixturevalue("podslice_ray")
            return jobs.enter_context(start(config))

        yield start_job
