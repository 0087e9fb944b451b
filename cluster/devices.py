"""The custom devices that podslice ships. A launch file names them as `cluster.devices:Trace`."""

from cluster.eager.nan_check import NanCheck
from cluster.eager.trace import Trace

__all__ = ["NanCheck", "Trace"]
