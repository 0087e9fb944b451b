"""How host 0, or the driver, reaches the job's `Committer`, which lives in the system actor."""

from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayTaskError

from actors import output
from actors.hosts import DEATHS
from cluster.checkpoint.distributed.committer import GRACE_SECONDS
from cluster.comm.failure import LostError
from cluster.core.errors import DeadlineExceededError


def call(system: Any, fence: str, timeout: float, method: str, *arguments: Any) -> Any:
    try:
        result, records = ray.get(
            system.commit.remote(fence, method, *arguments), timeout=timeout + GRACE_SECONDS
        )
    except RayTaskError as error:
        raise error.cause from None
    except GetTimeoutError:
        raise DeadlineExceededError(
            f"the checkpoints' storage did not answer the driver's node within hang_timeout "
            f"({timeout:g} s): check it, or allow longer"
        ) from None
    except DEATHS:
        raise LostError("the system actor, which commits the saves, died") from None
    output.replay(records)
    return result
