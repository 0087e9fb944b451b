"""ResNet-50 in the steady state. Everyone loads the same SavedModel."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from bench.suite import CLOSE_RACE, Contender, Goal, Row, Suite

MODEL, BATCH = "model", "batch.npz"
_EXPORT_SECONDS = 600
_TOLERANCE = 1e-4


class Classifier(Contender):
    """`inputs` is the folder of the model, and of a batch with the logits that Keras gave."""

    def __init__(self, inputs: Path, folder: Path) -> None:
        import numpy as np

        super().__init__(inputs, folder)
        with np.load(inputs / BATCH) as batch:
            self._images, self._expected = batch["images"], batch["logits"]

    def logits(self, images: Any) -> Any:
        """From a NumPy array to a NumPy array."""
        raise NotImplementedError

    def classify(self) -> float:
        import numpy as np

        self.logits(self._images)  # the others' turns have emptied the caches
        started = time.perf_counter()
        logits = self.logits(self._images)
        seconds = time.perf_counter() - started
        np.testing.assert_allclose(logits, self._expected, _TOLERANCE, _TOLERANCE, strict=True)
        return seconds


def _export(folder: Path) -> Path:
    command = [sys.executable, "-P", "-m", f"{__name__}.export", str(folder)]
    subprocess.run(command, stdout=sys.stderr, check=True, timeout=_EXPORT_SECONDS)
    return folder


_JAX, _NUMPY = "podslice, to_jax", "podslice, NumPy"
_PEERS = {
    "TensorFlow": f"{__name__}.peers:WithoutOneDnn",
    "TensorFlow with oneDNN": f"{__name__}.peers:WithOneDnn",
}
_GOALS = (Goal(tuple(_PEERS), 1 / 1.25, _JAX), Goal(tuple(_PEERS), 1 / 3, _NUMPY))

SUITE = Suite(
    {_JAX: f"{__name__}.ours:OnJax", _NUMPY: f"{__name__}.ours:OnNumPy", **_PEERS},
    (Row("ResNet-50, batch 8", "classify", _GOALS),),
    _export,
    rounds=CLOSE_RACE,
)
