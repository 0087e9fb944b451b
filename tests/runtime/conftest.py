from contextlib import ExitStack

import pytest

from cluster import start


@pytest.fixture
def thread_job():
    """Starts jobs whose hosts are threads: the same runtime as on Ray, in milliseconds."""
    with ExitStack() as jobs:
        yield lambda **keys: jobs.enter_context(start(keys, in_process=True))
