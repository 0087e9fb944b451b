"""Work on a store that is all round trips, in one process."""

import itertools
import time
from pathlib import Path

import numpy as np
from typer.testing import CliRunner

from bench.suite import Contender, seconds_each
from bench.suites.distant.trials import nearby, new_url
from cluster import checkpoint
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
from cluster.cli.app import app

_TENSORS, _DEVICES, _SIDE = 300, 4, 16


class Retention(Contender):
    def __init__(self, inputs: None, folder: Path) -> None:
        super().__init__(inputs, folder)
        self._checkpoints, self._steps = (
            checkpoint.Checkpointer(new_url(), keep=2),
            itertools.count(),
        )
        for _ in range(3):
            self._save()

    def time_save(self) -> float:
        time.sleep(1.1)  # GCS takes one write a second to a name
        seconds = seconds_each(self._save, 1)
        if len(self._checkpoints.steps()) != 2:
            raise ValueError("retention did not run")
        return seconds

    def close(self) -> None:
        self._checkpoints.close()

    def _save(self) -> None:
        self._checkpoints.save(next(self._steps), {"w": np.ones(1000, np.float32)}).result()


class _Pieces(Contender):
    """Has two copies of 300 tensors, each cut in columns over 4 devices."""

    def __init__(self, inputs: None, folder: Path) -> None:
        super().__init__(inputs, folder)
        values = np.random.default_rng(0).random((_TENSORS, _SIDE, _SIDE), np.float32)
        self.arrays, self.url = {f"layer{n}": each for n, each in enumerate(values)}, new_url()
        with begin(f"{folder}/a", [f"part-{n}" for n in range(_DEVICES)]) as transaction:
            write_parts({to: self._pieces(n) for n, to in enumerate(transaction.destinations)})
            transaction.commit()
        for file, copy in itertools.product(folder.iterdir(), "ab"):
            nearby().pipe_file(f"{self.url}/{copy}{file.name[1:]}", file.read_bytes())

    def time_ckpt(self, *arguments: str) -> float:
        started = time.perf_counter()
        result = CliRunner().invoke(app, ["ckpt", *arguments], catch_exceptions=False)
        if result.exit_code:
            raise ValueError(result.output)
        return time.perf_counter() - started

    def _pieces(self, device: int) -> list[Piece]:
        start, stop = (n * _SIDE // _DEVICES for n in (device, device + 1))
        box = ((0, _SIDE), (start, stop))
        return [Piece(name, a.shape, box, a[:, start:stop]) for name, a in self.arrays.items()]


class Restore(_Pieces):
    def time_pieces(self) -> float:
        started = time.perf_counter()
        restored = checkpoint.restore(f"{self.url}/a", self.arrays)
        seconds = time.perf_counter() - started
        np.testing.assert_equal(restored, self.arrays)
        return seconds


class Verify(_Pieces):
    def time_pieces(self) -> float:
        return self.time_ckpt("verify", f"{self.url}/a")


class Diff(_Pieces):
    def time_pieces(self) -> float:
        return self.time_ckpt("diff", f"{self.url}/a", f"{self.url}/b")


class Convert(_Pieces):
    def time_pieces(self) -> float:
        copy = self.folder / f"copy-{time.monotonic_ns()}"
        seconds = self.time_ckpt("convert", f"{self.url}/a", str(copy))
        np.testing.assert_equal(checkpoint.restore(copy, self.arrays), self.arrays)
        return seconds
