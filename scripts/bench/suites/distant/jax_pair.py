"""podslice and Orbax, each in 2 processes under `jax.distributed`."""

from typing import Any

from bench.gang import Gang
from bench.suites.checkpoints import jax_processes
from bench.suites.distant.trials import Pair, SlowPair


class _JaxPair(Pair):
    member: type[jax_processes.Process]

    def start(self) -> Gang:
        return jax_processes.start(self.member, self.inputs, self.url)

    def close(self) -> None:
        self.gang.call("close")
        super().close()


class Podslice(_JaxPair):
    member = jax_processes.PodsliceProcess


class _OrbaxProcess(jax_processes.OrbaxProcess):
    def __init__(self, *arguments: Any) -> None:
        from orbax.checkpoint._src.path import gcs_utils

        # It would ask for the bucket's kind over gRPC, which the emulator lacks.
        gcs_utils._get_bucket_info = lambda name: gcs_utils._BucketInfo()
        super().__init__(*arguments)


class Orbax(_JaxPair, SlowPair):
    member = _OrbaxProcess
