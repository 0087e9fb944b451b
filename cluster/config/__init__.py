"""The launch file: its keys, and how it is read and checked."""

from cluster.config.loading import load_config
from cluster.config.models import JobConfig
from cluster.config.problems import ConfigError

__all__ = ["ConfigError", "JobConfig", "load_config"]
