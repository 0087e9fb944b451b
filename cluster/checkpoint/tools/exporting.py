"""Writes a folder of safetensors, as Hugging Face lays them out.

The ranks of an export first save their shards into the folder, as a bundle. One process then
streams that into the files, so no tensor is ever whole in memory.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cluster.checkpoint.formats.bundle.reader import BundleReader
from cluster.checkpoint.formats.safetensors import writer
from cluster.checkpoint.formats.safetensors.reader import INDEX_SUFFIX, SUFFIX
from cluster.checkpoint.reader import Reader, TensorInfo, bytes_of
from cluster.checkpoint.tools.batching import whole_tensor
from cluster.checkpoint.tools.casting import as_float_dtype, has_floats
from cluster.checkpoint.tools.copying import Copy, copier, in_file_order
from cluster.checkpoint.tools.listing import Progress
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


def may_replace(name: str) -> bool:
    """Whether writing a model may replace or remove the file of this name in its folder."""
    return name in (_SINGLE, _INDEX) or _SHARD.fullmatch(name) is not None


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
        name = None if dtype is None else as_float_dtype(dtype).name
        return cls(folder.rstrip("/"), name, int(max_shard_size))

    def run(self) -> None:
        """Turns the bundle that the ranks have saved in the folder into the model."""
        storage, reader = storage_for(self.folder), BundleReader(self._at(SCRATCH))
        try:
            copies = {name: self._copy_of(reader, name) for name in reader.keys()}  # noqa: SIM118
            files = self.write(reader, copies, {})
        finally:
            for file in reader.files():
                storage.discard(file)
            self._discard_all(f"{SCRATCH}.data-")  # what a killed export has left
        size = wording.byte_size(sum(bytes_of(each.info) or 0 for each in copies.values()))
        log.info(
            "exported %s (%s) to %s, as %s",
            wording.count(len(copies), "tensor"),
            size,
            self.folder,
            wording.count(len(files), "file"),
        )

    def write(
        self,
        reader: Reader,
        copies: Mapping[str, Copy],
        metadata: Mapping[str, str],
        progress: Progress | None = None,
    ) -> list[str]:
        """The folder loads as the old model or the new one, or else not at all: never a mixture.

        Returns the names of the files that hold tensors.
        """
        shards = {file: in_file_order(held) for file, held in self._shards(copies).items()}
        ordered = {name: each for held in shards.values() for name, each in held.items()}
        infos = {file: {n: each.info for n, each in held.items()} for file, held in shards.items()}
        if not is_url(self.folder):
            DISK.make_directories(self.folder)
        try:
            self._write(infos, copier(reader, ordered, progress), metadata)
        finally:
            self._discard_all(_STAGED, f"{_INDEX}.podslice-tmp-")
        return list(shards)

    def _discard_all(self, *starts: str) -> None:
        storage = storage_for(self.folder)
        for name in storage.names_in(self.folder):
            if name.startswith(starts):
                storage.discard(self._at(name))

    def _write(
        self,
        shards: Mapping[str, Mapping[str, TensorInfo]],
        values_of: Callable[[str], Iterator[Array]],
        metadata: Mapping[str, str],
    ) -> None:
        storage = storage_for(self.folder)
        old = set(storage.names_in(self.folder))
        # Where files can be renamed, the old model stands until all of the new one is written.
        start = "" if is_url(self.folder) else _STAGED
        if not start:
            self._retire_index(old & shards.keys())
        for file, held in shards.items():
            writer.write(self._at(start + file), held, values_of, metadata)
        if start:
            self._retire_index(old & shards.keys())
            DISK.sync(self.folder)
            for file in shards:
                DISK.rename(self._at(start + file), self._at(file))
            DISK.sync(self.folder)
        if _SINGLE not in shards:
            sizes = (bytes_of(info) or 0 for held in shards.values() for info in held.values())
            homes = {name: file for file, held in shards.items() for name in held}
            index = {
                "metadata": {"total_size": sum(sizes)},
                "weight_map": dict(sorted(homes.items())),
            }
            replace_file(self._at(_INDEX), json.dumps(index, indent=2).encode() + b"\n")
        stale = [_INDEX if _SINGLE in shards else _SINGLE]  # loaders would prefer a single file
        for file in stale + sorted(filter(_SHARD.fullmatch, old - shards.keys())):
            storage.discard(self._at(file))

    def _retire_index(self, replaced: set[str]) -> None:
        """Before the `replaced` files change, since it would name files of both models."""
        if replaced - {_SINGLE}:
            storage_for(self.folder).discard(self._at(_INDEX))

    def _shards(self, copies: Mapping[str, Copy]) -> dict[str, dict[str, Copy]]:
        """A tensor that is over the limit gets a file of its own."""
        shards: list[dict[str, Copy]] = [{}]
        used = 0
        for name, each in copies.items():
            size = bytes_of(each.info) or 0
            if shards[-1] and used + size > self.max_shard_size:
                shards.append({})
                used = 0
            shards[-1][name], used = each, used + size
        if len(shards) == 1:
            return {_SINGLE: shards[0]}
        return {
            f"model-{n:05d}-of-{len(shards):05d}{SUFFIX}": each for n, each in enumerate(shards, 1)
        }

    def _copy_of(self, reader: Reader, name: str) -> Copy:
        info = reader.info(name)
        if self.dtype and has_floats(info):
            info = TensorInfo(info.shape, dtypes.as_dtype(self.dtype))
        return Copy(whole_tensor(reader, name), info)

    def _at(self, name: str) -> str:
        return os.path.join(self.folder, name)
