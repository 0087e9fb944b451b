"""Orbax's checkpoints as a `Reader`. A stored piece is a Zarr chunk, and has no checksum."""

import copy
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from cluster.checkpoint.formats.orbax import runs
from cluster.checkpoint.formats.orbax.arrays import StoredArray
from cluster.checkpoint.formats.orbax.items import read_contents
from cluster.checkpoint.formats.orbax.stores import Store
from cluster.checkpoint.pieces.data_in import Coded
from cluster.checkpoint.pieces.tiling import fits, uncut
from cluster.checkpoint.reader import Needs, Reader, StoredTensor, TensorInfo
from cluster.core import wording
from cluster.core.boxes import Box
from cluster.core.dtypes import STRING, Array
from cluster.core.errors import Error
from cluster.storage.base import Files
from cluster.storage.files import storage_for

log = logging.getLogger("podslice")
_Request: TypeAlias = tuple[str, Box, Array]
_SMALL_BYTES = 1 << 20  # chunks up to this size are fetched together, to save requests
_BATCH_BYTES = 32 << 20


class OrbaxReader(Reader):
    """Reads one step, or one item of a step. All of its metadata is read as it is opened."""

    format = "orbax"

    def __init__(self, folder: str, names: list[str]) -> None:
        super().__init__(folder)
        contents = read_contents(folder, names)
        self.root_item = contents.root_item
        self._leaves, self._documents = contents.leaves, contents.files
        self._way: Files | None = None
        self._fetched: dict[Store, dict[str, memoryview]] = {}

    def keys(self) -> list[str]:
        return sorted(self._leaves)

    def files(self) -> list[str]:
        every = {name: range(array.zarr.count) for name, array in self._arrays(self._leaves)}
        data = (file for store, keys in self._keys(every).items() for file in store.files(keys))
        return list(dict.fromkeys([*self._documents, *data]))

    def subset(self, needs: Needs) -> Reader:
        twin = copy.copy(self)
        stores = {store: store.only(keys) for store, keys in self._keys(needs).items()}
        twin._way, twin._leaves = None, {name: self._leaves[name] for name in needs}
        for name, array in self._arrays(needs):
            twin._leaves[name] = replace(array, store=stores[array.store])
        return twin

    def through(self, files: Files) -> Reader:
        twin = copy.copy(self)
        twin._way = files
        return twin

    def read_into(self, requests: Iterable[_Request], cast: bool = False) -> None:
        for batch, small in self._batches(requests):
            twin = copy.copy(self)
            limit = max((array.most_stored_bytes for _, array in self._arrays(small)), default=0)
            twin._fetched = {
                store: store.read(keys, self._way, limit)
                for store, keys in self._keys(small).items()
            }
            Reader.read_into(twin, batch, cast)

    def _find(self, name: str) -> StoredTensor | None:
        leaf = self._leaves.get(name)
        if isinstance(leaf, Error):
            raise leaf.with_traceback(None)
        if isinstance(leaf, bytes):
            string = Coded(None, partial(np.array, [leaf], object))
            return StoredTensor(TensorInfo((), STRING), uncut(()), lambda _: string)
        if leaf is None:
            return None
        locate = partial(leaf.locate, self._way, self._fetched.get(leaf.store, {}))
        return StoredTensor(TensorInfo(leaf.zarr.shape, leaf.zarr.dtype), leaf.zarr.tiling, locate)

    def _arrays(self, names: Iterable[str]) -> Iterator[tuple[str, StoredArray]]:
        leaves = ((name, self._leaves.get(name)) for name in names)
        return ((name, leaf) for name, leaf in leaves if isinstance(leaf, StoredArray))

    def _keys(self, needs: Needs) -> dict[Store, list[str]]:
        keys: dict[Store, list[str]] = defaultdict(list)
        for name, array in self._arrays(needs):
            keys[array.store] += map(array.key, needs[name])
        return keys

    def _batches(self, requests: Iterable[_Request]) -> Iterator[tuple[list[_Request], Needs]]:
        """The requests, a tensor's all in one batch, each batch with the small chunks it needs."""
        by_name: dict[str, list[_Request]] = defaultdict(list)
        for request in requests:
            by_name[request[0]].append(request)
        batch, small, size = list[_Request](), dict[str, list[int]](), 0
        for name, own in by_name.items():
            positions, more = self._small_chunks(name, [box for _, box, _ in own])
            if size + more > _BATCH_BYTES:
                yield batch, small
                batch, small, size = [], {}, 0
            batch += own
            size += more
            if positions:
                small[name] = positions
        yield batch, small

    def _small_chunks(self, name: str, windows: list[Box]) -> tuple[list[int], int]:
        """As many of those that the windows touch as a batch can hold, and their bytes."""
        leaf = self._leaves.get(name)
        if not isinstance(leaf, StoredArray) or (size := leaf.zarr.chunk_bytes) > _SMALL_BYTES:
            return [], 0
        valid = (window for window in windows if fits(window, leaf.zarr.shape))
        touched = {at for window in valid for at in leaf.zarr.tiling.covering(window)[0]}
        positions = sorted(touched)[: _BATCH_BYTES // size]
        return positions, len(positions) * size


def find(directory: str, names: list[str]) -> OrbaxReader | None:
    """An item, a step, or the latest finished step of a run."""
    folder = directory.rstrip("/")
    if runs.is_checkpoint(names) or runs.is_early_step(folder, names):
        runs.check_finished(folder, names)
        return OrbaxReader(folder, names)
    run = runs.find_run(directory, names)
    if run.finished:
        for warning in run.passed_over():
            log.warning("%s", warning)
        step = run.finished[max(run.finished)]
        if bundles := [name for name in names if name.endswith(".index")]:
            log.warning(
                "opening Orbax's %s, since no state file names %s: open a bundle by its name",
                step,
                wording.some(bundles),
            )
        return OrbaxReader(step, storage_for(step).names_in(step))
    if run.unfinished:
        raise runs.unfinished(run.unfinished[max(run.unfinished)])
    return None


def implied_item(step: str, keys: Collection[str]) -> str | None:
    """The one of `keys` that is the name of the step's lone item, and not of a node in it."""
    reader = OrbaxReader(step, storage_for(step).names_in(step))
    tops = {name.partition("/")[0] for name in reader.keys()}  # noqa: SIM118
    return reader.root_item if reader.root_item in set(keys) - tops else None
