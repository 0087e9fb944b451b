"""The Ray actors and tasks of a job. They only carry calls: the logic is in cluster.runtime."""
