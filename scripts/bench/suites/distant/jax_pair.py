"""podslice and Orbax, each in 2 processes under `jax.distributed`."""

from bench.gang import Gang
from bench.suites.checkpoints import jax_processes
from bench.suites.distant.trials import Pair


class _JaxPair(Pair):
    member: type[jax_processes.Process]

    def start(self) -> Gang:
        return jax_processes.start(self.member, self.inputs, self.url)

    def close(self) -> None:
        self.gang.call("close")
        super().close()


class Podslice(_JaxPair):
    member = jax_processes.PodsliceProcess


class Orbax(_JaxPair):
    member = jax_processes.OrbaxProcess
