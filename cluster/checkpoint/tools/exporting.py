"""Turns a bundle into a folder of safetensors, as Hugging Face lays them out.

The ranks of an export first save their shards into the folder, as a bundle. One process then
streams that into the files, so no tensor is ever whole in memory.
"""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cluster.checkpoint.formats.bundle.reader import BundleReader
from cluster.checkpoint.formats.safetensors import writer
from cluster.checkpoint.formats.safetensors.reader import INDEX_SUFFIX, SUFFIX
from cluster.checkpoint.reader import STREAM_BYTES, Reader, TensorInfo, bytes_of
from cluster.core import dtypes, wording
from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.storage.files import DISK, is_url, replace_file, storage_for

log = logging.getLogger("podslice")
MAX_SHARD_BYTES = 5 * 10**9
SCRATCH = "podslice-export"
_SINGLE, _INDEX = f"model{SUFFIX}", f"model{INDEX_SUFFIX}"
_STAGED = f"{SCRATCH}-new."
_SHARD = re.compile(r"model-[0-9]{5}-of-[0-9]{5}\.safetensors")


def check(name: str, info: TensorInfo) -> None:
    if reason := writer.obstacle(name, info):
        raise InvalidArgumentError(f"cannot export {name!r}, since {reason}: leave it out")


@dataclass(frozen=True, slots=True)
class Export:
    folder: str
    dtype: str | None  # of the floats
    max_shard_size: int

    @classmethod
    def of(cls, folder: str, dtype: Any, max_shard_size: Any) -> "Export":
        """From a user's arguments."""
        if folder.endswith(SUFFIX):
            raise InvalidArgumentError(
                f"export takes a folder, and writes {_SINGLE} in it: try {os.path.dirname(folder)}"
            )
        if not isinstance(max_shard_size, int | float) or not 1 <= max_shard_size < 2**63:
            raise InvalidArgumentError(
                f"max_shard_size is a number of bytes, such as 5 * 10**9, not {max_shard_size!r}"
            )
        if dtype is not None:
            is_torch = type(dtype).__module__ == "torch"
            dtype = dtypes.as_array_dtype(str(dtype).removeprefix("torch.") if is_torch else dtype)
            if not dtypes.is_float(dtype) or writer.obstacle("", TensorInfo((), dtype)):
                raise InvalidArgumentError(f"`dtype` is a float type of safetensors, not {dtype}")
        return cls(folder.rstrip("/"), None if dtype is None else dtype.name, int(max_shard_size))

    def run(self) -> None:
        """The folder loads as the old model or the new one, or else not at all: never a mixture."""
        storage, reader = storage_for(self.folder), BundleReader(self._at(SCRATCH))
        try:
            infos = {name: self._as_stored(reader.info(name)) for name in reader.keys()}  # noqa: SIM118
            files = self._write(reader, infos, set(storage.names_in(self.folder)))
        finally:
            for file in reader.files():
                storage.discard(file)
            for name in storage.names_in(self.folder):  # also what a killed export has left
                if name.startswith((_STAGED, f"{SCRATCH}.data-", f"{_INDEX}.podslice-tmp-")):
                    storage.discard(self._at(name))
        size = wording.byte_size(sum(bytes_of(info) or 0 for info in infos.values()))
        tensors = wording.count(len(infos), "tensor")
        log.info(
            "exported %s (%s) to %s, as %s",
            tensors,
            size,
            self.folder,
            wording.count(files, "file"),
        )

    def _write(self, reader: Reader, infos: Mapping[str, TensorInfo], old: set[str]) -> int:
        def values_of(name: str) -> Iterator[Array]:
            for _, values in reader.chunks(name, STREAM_BYTES):
                yield values.astype(dtypes.as_array_dtype(infos[name].dtype), copy=False)

        shards, storage = self._shards(infos), storage_for(self.folder)
        # Where files can be renamed, the old model stands until all of the new one is written.
        start = "" if is_url(self.folder) else _STAGED
        if not start:
            self._retire_index(old & shards.keys())
        for file, held in shards.items():
            writer.write(self._at(start + file), held, values_of, {})
        if start:
            self._retire_index(old & shards.keys())
            DISK.sync(self.folder)
            for file in shards:
                DISK.rename(self._at(start + file), self._at(file))
            DISK.sync(self.folder)
        if _SINGLE not in shards:
            index = {
                "metadata": {"total_size": sum(bytes_of(info) or 0 for info in infos.values())},
                "weight_map": {name: file for file, held in shards.items() for name in held},
            }
            replace_file(self._at(_INDEX), json.dumps(index, indent=2).encode() + b"\n")
        stale = [_INDEX if _SINGLE in shards else _SINGLE]  # loaders would prefer a single file
        for file in stale + sorted(filter(_SHARD.fullmatch, old - shards.keys())):
            storage.discard(self._at(file))
        return len(shards)

    def _retire_index(self, replaced: set[str]) -> None:
        """Before the `replaced` files change, since it would name files of both models."""
        if replaced - {_SINGLE}:
            storage_for(self.folder).discard(self._at(_INDEX))

    def _shards(self, infos: Mapping[str, TensorInfo]) -> dict[str, dict[str, TensorInfo]]:
        """A tensor that is over the limit gets a file of its own."""
        shards: list[dict[str, TensorInfo]] = [{}]
        used = 0
        for name, info in infos.items():
            if shards[-1] and used + (bytes_of(info) or 0) > self.max_shard_size:
                shards, used = [*shards, {}], 0
            shards[-1][name], used = info, used + (bytes_of(info) or 0)
        if len(shards) == 1:
            return {_SINGLE: shards[0]}
        return {
            f"model-{n:05d}-of-{len(shards):05d}{SUFFIX}": each for n, each in enumerate(shards, 1)
        }

    def _as_stored(self, info: TensorInfo) -> TensorInfo:
        is_float = isinstance(info.dtype, np.dtype) and dtypes.is_float(info.dtype)
        return (
            TensorInfo(info.shape, dtypes.as_dtype(self.dtype)) if self.dtype and is_float else info
        )

    def _at(self, name: str) -> str:
        return os.path.join(self.folder, name)
