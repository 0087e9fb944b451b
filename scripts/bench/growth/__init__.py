"""Studies of podslice as its work grows. Each takes a scratch folder, and gives a table."""

STUDIES = {
    "growth": "bench.growth.tenfold:study",
    "many-devices": "bench.growth.devices:study",
    "busiest-host": "bench.growth.busiest_host:study",
    "large-graphs": "bench.growth.graphs:study",
    "long-run": "bench.growth.long_run:study",
}
