"""Studies of growth and of failures. Each takes a scratch folder, and gives a table."""

STUDIES = {
    "growth": "bench.growth.tenfold:study",
    "many-devices": "bench.growth.devices:study",
    "busiest-host": "bench.growth.busiest_host:study",
    "large-graphs": "bench.growth.graphs:study",
    "long-run": "bench.growth.long_run:study",
    "recovery": "bench.recovery.kills:study",
    "goodput": "bench.recovery.kills:goodput_study",
    "snapshots": "bench.recovery.snapshots:study",
    "soak": "bench.recovery.soak:study",
}
