"""How long `worker.checkpoints.save` keeps a program from its next step."""

import itertools
import time
from pathlib import Path
from typing import Any

from bench.suite import Contender
from bench.suites.checkpoints.workload import JOB, Workload, digests, sharding
from cluster import checkpoint, start


class MeshVariables(Contender):
    backend = "numpy"

    def __init__(self, inputs: Workload, folder: Path) -> None:
        super().__init__(inputs, folder)
        kept = {"directory": str(folder), "keep": 1}
        self._job = start({**JOB, "backend": self.backend, "checkpoints": kept}, address="local")
        self._job.run(self.hold, inputs)
        self._steps = itertools.count()

    @staticmethod
    def hold(worker: Any, workload: Workload) -> None:
        worker.restore(workload.source, sharding=workload.rules("rows"))

    @staticmethod
    def save(worker: Any, step: int) -> float:
        worker.barrier()
        started = time.perf_counter()
        worker.checkpoints.save(step)
        return time.perf_counter() - started

    def time_blocked(self) -> float:
        seconds: float = max(self._job.run(self.save, next(self._steps)))  # waits for the save
        with checkpoint.open(self.folder) as reader:
            saved = {name: reader.read(name) for name in self.inputs.shapes}
        self.inputs.check(digests(saved, "rows"), "rows")
        return seconds

    def close(self) -> None:
        self._job.close()


class JaxArrays(MeshVariables):
    backend = "jax"

    @staticmethod
    def hold(worker: Any, workload: Workload) -> None:
        import jax

        def like(shape: tuple[int, ...]) -> Any:
            rows = jax.NamedSharding(worker.jax_mesh, jax.P(*sharding(len(shape), "rows")))
            return jax.ShapeDtypeStruct(shape, "float32", sharding=rows)

        wanted = {name: like(shape) for name, shape in workload.shapes.items()}
        worker.state = worker.restore(workload.source, wanted)

    @staticmethod
    def save(worker: Any, step: int) -> float:
        from bench.suites.checkpoints.donating import blocked_by

        # The warm-up. A run of a job frees its buffers as it ends, and each round is one.
        worker.checkpoints.save(step, worker.state).result()
        worker.barrier()
        seconds, worker.state = blocked_by(lambda s: worker.checkpoints.save(step, s), worker.state)
        return seconds
