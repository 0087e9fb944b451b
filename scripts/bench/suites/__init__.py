"""Every suite, by the name that the command takes, in the order of the report."""

SUITES = {
    "gpt2": "bench.suites.checkpoints:GPT2",
    "background": "bench.suites.checkpoints:BACKGROUND",
    "standalone-jax": "bench.suites.checkpoints:STANDALONE_JAX",
    "small-tensors": "bench.suites.checkpoints:SMALL_TENSORS",
    "standalone-torch": "bench.suites.standalone_torch:SUITE",
    "distant-s3": "bench.suites.distant:S3",
    "distant-gcs": "bench.suites.distant:GCS",
    "distant-s3-small": "bench.suites.distant:S3_SMALL",
    "distant-gcs-small": "bench.suites.distant:GCS_SMALL",
    "ops": "bench.suites.ops:SUITE",
    "all-reduce": "bench.suites.all_reduce:SUITE",
    "new-process": "bench.suites.new_process:SUITE",
    "resnet": "bench.suites.resnet:SUITE",
    "sessions": "bench.suites.sessions:SUITE",
    "jax-step": "bench.suites.jax_step:SUITE",
    "job-start": "bench.suites.job_start:SUITE",
}
