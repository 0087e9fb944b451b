"""Time the bookkeeping of a save and a restore as their devices and pieces grow. No Ray."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from cluster.checkpoint.formats.bundle.excerpts import excerpts
from cluster.runtime.restore_plan import Plan

from bench.report import table
from bench.results import duration
from cluster import checkpoint
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.distributed.save_plan import TensorSpec, saving_spec
from cluster.checkpoint.dtensor_prefixes import device_prefix
from cluster.checkpoint.formats.bundle.reader import BundleReader
from cluster.checkpoint.formats.bundle.writer import Piece, write_parts
from cluster.core import boxes
from cluster.layout import Layout, Mesh
from cluster.layout.hosts import Hosts

TENSORS = 123  # on 4,096 devices, just over 500,000 pieces
SIDES = (16, 32, 64)
DEVICES_PER_HOST = 4
BLOCKS = ((1, 1), (2, 1), (1, 4))  # tiny, so that the bookkeeping is what is timed


def measure(side: int, folder: Path) -> dict[str, float]:
    """CPU seconds for each step, on a square mesh."""
    seconds: dict[str, float] = {}

    @contextmanager
    def timing(step: str) -> Iterator[None]:
        start = time.process_time()
        yield
        seconds[step] = time.process_time() - start

    layout, prefix = Layout(Mesh({"x": side, "y": side}), ("x", "y")), str(folder / "ckpt")
    arrays = {}
    for number in range(TENSORS):
        shape = layout.global_shape(BLOCKS[number % len(BLOCKS)])
        arrays[f"layer/{number}"] = np.arange(math.prod(shape), dtype="f4").reshape(shape) + number
    specs = [TensorSpec(name, a.shape, a.dtype, layout) for name, a in arrays.items()]
    with timing("plan"):
        plan = saving_spec(specs)
    with begin(prefix, [device_prefix("ckpt", device, side**2) for device in plan]) as transaction:
        for destination, saves in zip(transaction.destinations, plan.values(), strict=True):
            pieces = [Piece(s.name, s.shape, b, arrays[s.name][boxes.index(b)]) for s, b in saves]
            write_parts({destination: pieces})
        with timing("merge"):
            transaction.commit()
    with timing("open"):
        reader = checkpoint.open(prefix)
    assert isinstance(reader, BundleReader)
    hosts = Hosts(side**2 // DEVICES_PER_HOST, DEVICES_PER_HOST)
    for step, wanted in (("replicated", Layout(layout.mesh, (None, None))), ("same", layout)):
        with timing(step):
            needs = Plan(reader, dict.fromkeys(arrays, wanted), hosts).needs
            last = excerpts(reader._index, needs, range(1, hosts.count))[hosts.count - 1]
    with timing("one host"):
        own = BundleReader(prefix, last)
        blocks = [(n, b, np.empty(boxes.shape_of(b), "f4")) for n in arrays for b in own.pieces(n)]
        own.read_into(blocks)
    for name, box, values in blocks:
        np.testing.assert_array_equal(values, arrays[name][boxes.index(box)])
    if sum(len(reader.pieces(name)) for name in arrays) != TENSORS * side**2:
        raise SystemExit("the checkpoint has the wrong number of pieces")
    for name in list(arrays)[-len(BLOCKS) :]:
        np.testing.assert_array_equal(reader.read(name), arrays[name])
    return seconds


def study(folder: Path) -> str:
    lines = []
    for side in SIDES:
        seconds, pieces = measure(side, folder / str(side)), TENSORS * side**2
        *once, one_host = seconds.values()
        cells = [f"{each:.2f} s ({each / pieces * 1e6:.1f})" for each in once] + [
            duration(one_host)
        ]
        index = (folder / str(side) / "ckpt.index").stat().st_size
        lines.append([f"{side**2:,}", f"{pieces:,}", f"{index / 1e6:.1f} MB", *cells])
    steps = ("Plan a save", "Merge", "Open", "Deal, replicated", "Deal, as saved", "One host")
    return table(("Devices", "Pieces", "Index", *steps), lines)
