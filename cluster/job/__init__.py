"""The driver. Importing it does not import Ray."""

from cluster.job.job import Job, start

__all__ = ["Job", "start"]
