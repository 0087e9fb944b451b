"""The save task, as Ray runs it."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.hosts import RayHosts
from cluster.core.errors import UnavailableError
from cluster.runtime.save_task import SaveReport, SaveRequest, run_save


@ray.remote(num_cpus=0, max_retries=0)
def save_task(request: SaveRequest, workers: Sequence[Any]) -> SaveReport:
    return run_save(request, RayHosts(workers))


def launch(request: SaveRequest, workers: Sequence[Any]) -> SaveReport:
    """Run it on the caller's node, which sees the same disks. Its waits have deadlines."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    try:
        report: SaveReport = ray.get(
            save_task.options(scheduling_strategy=here).remote(request, workers)
        )
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise UnavailableError(
            f"the save task for {request.prefix} died ({type(error).__name__}): save again"
        ) from None
    return report
