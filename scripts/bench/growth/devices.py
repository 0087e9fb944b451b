"""Time the bookkeeping of a save and a restore as their devices and pieces grow. No Ray."""

import math
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bench.report import table
from bench.results import duration
from cluster import checkpoint
from cluster.checkpoint.commit.transaction import begin
from cluster.checkpoint.distributed.restore_plan import RestorePlan, Takers
from cluster.checkpoint.distributed.save_plan import Kind, Writer, plan_save
from cluster.checkpoint.dtensor_prefixes import device_prefix
from cluster.checkpoint.formats.bundle.writer import TensorGroup, write_parts
from cluster.core import boxes
from cluster.layout import Layout, Mesh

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
    names, hosts = list(arrays), side**2 // DEVICES_PER_HOST
    members = [range(first, TENSORS, len(BLOCKS)) for first in range(len(BLOCKS))]
    shapes = [layout.global_shape(block) for block in BLOCKS]
    held = [[layout.box(s, layout.block_of(at)) for at in range(side**2)] for s in shapes]
    with timing("plan"):
        kinds = []
        for alike, shape, by_device in zip(members, shapes, held, strict=True):
            holders = {b: [Writer(*divmod(at, DEVICES_PER_HOST))] for at, b in enumerate(by_device)}
            kinds.append(Kind(names[alike[0]], len(alike), shape, np.dtype("f4"), holders))
        plan = plan_save(kinds, hosts)
    with begin(
        prefix, [device_prefix("ckpt", at, side**2) for at in range(side**2)]
    ) as transaction:
        for destination, orders in zip(transaction.destinations, plan.values(), strict=True):
            groups = []
            for kind, start, stop, _, piece in orders:
                some = [names[number] for number in members[kind][start:stop]]
                values = [arrays[name][boxes.index(piece)] for name in some]
                groups.append(TensorGroup(some, shapes[kind], piece, values))
            write_parts({destination: groups})
        with timing("merge"):
            transaction.commit()
    with timing("open"):
        reader = checkpoint.open(prefix)
    replicated = [{boxes.whole(shape): list(range(hosts))} for shape in shapes]
    as_saved = [{b: [at // DEVICES_PER_HOST] for at, b in enumerate(each)} for each in held]
    for step, wanted in (("replicated", replicated), ("same", as_saved)):
        with timing(step):
            dealing = RestorePlan(reader, names, hosts, can_pass=True)
            for alike, takers in zip(members, wanted, strict=True):
                dealing.add(alike, Takers(takers))
            shares = [reader.subset(each.needs) for each in dealing.duties[1:]]
    with timing("one host"):
        own = pickle.loads(pickle.dumps(shares[-1]))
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
