"""What each host does for `podslice check`. Each test is a function of the worker."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import Error
from cluster.record import provenance
from cluster.runtime.worker import Worker
from cluster.storage.files import is_url, storage_for

T = TypeVar("T")
BYTES = 16 << 20  # that each host sums, and saves
_LINK_BYTES = 4 << 20
_SIDE = 512  # of the matrices that each device multiplies
_ROUNDS = 3


class Inventory(NamedTuple):
    machine: str
    versions: dict[str, str]
    devices: int | None  # None if the backend did not start
    device_kind: str | None


class Timing(NamedTuple):
    """`size` bytes, or floating-point operations, took `seconds`."""

    is_right: bool
    size: int
    seconds: float


def identify(worker: Worker) -> Inventory:
    return Inventory(socket.gethostname(), provenance.versions(), None, None)


def inventory(worker: Worker) -> Inventory:
    devices = _jax_devices(worker)
    kind = devices[0].device_kind if devices and devices[0].platform != "cpu" else "virtual"
    return identify(worker)._replace(
        devices=len(devices or worker.mesh.local_ids), device_kind=kind
    )


def compute(worker: Worker) -> Timing:
    """A matrix product on each device, which waits for no other host. The slowest counts."""
    matrix = _pattern(_SIDE * _SIDE, 0).reshape(_SIDE, _SIDE)
    copies: list[Any] = [matrix]
    if devices := _jax_devices(worker):
        import jax

        copies = [jax.device_put(matrix, device) for device in devices]
    runs = [_best(partial(_square, each)) for each in copies]
    # Whole numbers this small are exact even in a TPU's bfloat16 products.
    column_sums = matrix.sum(0, dtype=np.float64) @ matrix
    is_right = all(np.array_equal(got.sum(0, dtype=np.float64), column_sums) for got, _ in runs)
    return Timing(is_right, 2 * _SIDE**3, max(seconds for _, seconds in runs))


def link(worker: Worker) -> Timing:
    """A swap with each of two neighbours. The quicker counts, so a slow host slows only itself."""
    own, timings = _pattern(_LINK_BYTES // 4, worker.index), []
    for parity in (0, 1):
        peer = (worker.index + (1 if worker.index % 2 == parity else -1)) % worker.count
        # In an odd ring, one host of each round has no partner.
        is_paired = worker.count % 2 == 0 or abs(peer - worker.index) == 1
        sends = {peer: [own]} if is_paired else {}
        swap = partial(worker._collectives.link.exchange, "check()", sends, list(sends))
        heard, seconds = _best(swap, worker.barrier)
        if is_paired:
            is_right = np.array_equal(heard[peer][0], _pattern(own.size, peer))
            timings.append(Timing(is_right, own.nbytes, seconds))
    return Timing(all(t.is_right for t in timings), own.nbytes, min(t.seconds for t in timings))


def all_reduce(worker: Worker) -> Timing:
    """Through XLA under JAX, and else through podslice's own collectives."""
    if _jax_devices(worker):
        return _all_reduce_in_xla(worker)
    own = _pattern(BYTES // 4, worker.index)
    total, seconds = _best(partial(worker.all_reduce, own), worker.barrier)
    return Timing(np.array_equal(total, _sum_of(own.size, worker.count)), own.nbytes, seconds)


def storage(worker: Worker, folder: str) -> tuple[Timing, Timing]:
    """A save to `folder` and a restore from it: this host's own writes, and the whole restore."""
    sizes, each = worker.mesh.axes, BYTES // 4 // len(worker.mesh.local_ids)
    shape, sharding = (*sizes.values(), each), (*sizes, None)

    def block(at: tuple[slice, ...]) -> Array:
        position = int(np.ravel_multi_index([part.start for part in at[:-1]], shape[:-1]))
        values = np.random.default_rng(position).random(each, np.float32)
        return values.reshape((1,) * len(sizes) + (each,))

    saved = worker.variable("check", block, sharding, shape=shape, dtype=np.float32).value
    report = worker.save(os.path.join(folder, "ckpt"), {"x": saved})
    own = [device for device in report.devices if device.host == worker.index]
    written = Timing(True, sum(device.size for device in own), own[0].host_seconds)
    like, started = (
        SimpleNamespace(shape=shape, dtype=np.float32, sharding=sharding),
        time.monotonic(),
    )
    blocks = worker.restore(report, {"x": like})["x"].payload.blocks
    seconds = time.monotonic() - started
    is_right = all(np.array_equal(blocks[at], old) for at, old in saved.payload.blocks.items())
    return written, Timing(is_right, written.size, seconds)


def remove(folder: str) -> None:
    """The files of a save in an object store, which takes the workers' credentials."""
    store = storage_for(folder)
    with suppress(Error):
        for name in store.names_in(folder) if is_url(folder) else ():
            if store.is_file(path := os.path.join(folder, name)):
                store.discard(path)
            else:
                remove(path)


def remove_on_first(worker: Worker, folder: str) -> None:
    if worker.index == 0:
        remove(folder)


def _all_reduce_in_xla(worker: Worker) -> Timing:
    import jax

    mesh, each = worker.jax_mesh, BYTES // 4 // len(worker.mesh.local_ids)
    split, whole = jax.P(mesh.axis_names), jax.P()  # type: ignore[no-untyped-call]

    def row(at: Any) -> Array:
        return _pattern(each, at[0].start or 0)[None]

    parts = jax.make_array_from_callback((mesh.size, each), jax.NamedSharding(mesh, split), row)
    add = partial(jax.lax.psum, axis_name=mesh.axis_names)
    program = jax.jit(jax.shard_map(add, mesh=mesh, in_specs=split, out_specs=whole))
    total, seconds = _best(lambda: program(parts).block_until_ready(), worker.barrier)
    expected = _sum_of(each, mesh.size)
    is_right = all(np.array_equal(own.data[0], expected) for own in total.addressable_shards)
    return Timing(is_right, 4 * each, seconds)


def _jax_devices(worker: Worker) -> list[Any]:
    return list(worker.jax_mesh.local_devices) if worker._backend.jax_devices else []


def _square(matrix: Any) -> Array:
    return np.asarray(matrix @ matrix)


def _pattern(size: int, seed: int) -> Array:
    """Small whole numbers that differ by place and by `seed`, so that every sum is exact."""
    return np.resize(((np.arange(7) + seed) % 7).astype(np.float32), size)


def _sum_of(size: int, seeds: int) -> Array:
    return np.resize(sum(_pattern(7, seed) for seed in range(seeds)), size)


def _best(work: Callable[[], T], line_up: Callable[[], None] = lambda: None) -> tuple[T, float]:
    """The last result, and the least time. The first round also compiles and connects."""
    times = []
    for _ in range(_ROUNDS):
        line_up()
        started = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - started)
    return result, min(times)
