"""Copies a checkpoint into a bundle or safetensors, with every tensor stored whole."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from cluster.checkpoint.formats.bundle import tensor_slices
from cluster.checkpoint.formats.bundle.names import index_file, prefix_of
from cluster.checkpoint.formats.safetensors import writer as safetensors_writer
from cluster.checkpoint.formats.safetensors.reader import INDEX_SUFFIX, SUFFIX, SafetensorsReader
from cluster.checkpoint.reader import Reader, TensorInfo
from cluster.checkpoint.tools import exporting
from cluster.checkpoint.tools.batching import whole_tensor
from cluster.checkpoint.tools.copying import Copy, copier, in_file_order, in_reading_order
from cluster.checkpoint.tools.listing import Progress, list_tensors
from cluster.checkpoint.tools.selecting import Edits
from cluster.checkpoint.writing import check_empty_save, write_safetensors, write_streams
from cluster.core import errors
from cluster.core.dtypes import Opaque
from cluster.storage import files
from cluster.storage.paths import PathLike, as_destination, as_path

_NO_EDITS = Edits()


@dataclass(frozen=True, slots=True)
class Conversion:
    """What a conversion will do. Making one writes nothing."""

    source: Reader
    target: str
    format: str
    tensors: Mapping[str, Copy]  # by their names in the target
    unsupported: Mapping[str, str]  # why each is left out
    unselected: list[str]
    max_shard_size: int | None  # if the target is a folder

    def run(self, progress: Progress | None = None) -> list[str]:
        """The target appears whole and durable, or stays as it was. Returns a folder's shards."""
        if not self.tensors:
            check_empty_save(self.target)
        notes = self.source.metadata() if isinstance(self.source, SafetensorsReader) else {}
        if self.max_shard_size is not None:
            folder = exporting.Export.of(self.target, None, self.max_shard_size)
            return folder.write(self.source, self.tensors, notes, progress)
        is_bundle = self.format == "bundle"
        ordered = (in_reading_order if is_bundle else in_file_order)(self.tensors)
        values_of = copier(self.source, ordered, progress)
        infos = {name: each.info for name, each in ordered.items()}
        if is_bundle:
            streams = ((n, info.shape, info.dtype, values_of(n)) for n, info in infos.items())
            write_streams(self.target, streams)
        else:
            write_safetensors(self.target, infos, values_of, notes)
        return []


def plan_conversion(
    source: Reader, target: PathLike, edits: Edits = _NO_EDITS, max_shard_size: int | None = None
) -> Conversion:
    """The target is a folder of safetensors if `max_shard_size` is given.

    If not, one that ends in .safetensors is such a file, and any other is a bundle's prefix.
    """
    if max_shard_size is None:
        path = as_destination(target)
        is_bundle = not path.endswith(SUFFIX)
        path = (prefix_of(path) or path) if is_bundle else path
        _check_target(source, path, index_file(path) if is_bundle else path)
    else:
        path, is_bundle = _as_folder(source, target), False
    obstacle = _obstacle_in_bundle if is_bundle else safetensors_writer.obstacle
    chosen = edits.chosen(source.keys())
    listing, names = list_tensors(source, chosen), edits.new_names(chosen)
    dtypes = edits.new_dtypes(listing.tensors)
    tensors, unsupported = {}, {}
    for name, error in listing.unreadable.items():
        if not isinstance(error, errors.UnimplementedError):
            raise error
        unsupported[name] = "podslice cannot read its dtype"
    for name, info in listing.tensors.items():
        info = TensorInfo(info.shape, dtypes.get(name, info.dtype))
        if reason := obstacle(names[name], info):
            unsupported[name] = reason
        else:
            tensors[names[name]] = Copy(whole_tensor(source, name), info)
    if max_shard_size is None and (unsupported or edits != _NO_EDITS):
        # The source may be a bundle of the target's name, which the target replaces.
        _check_target(source, path, index_file(path))
    unselected = sorted(set(source.keys()).difference(chosen))
    kind = "bundle" if is_bundle else "safetensors"
    return Conversion(source, path, kind, tensors, unsupported, unselected, max_shard_size)


def _as_folder(source: Reader, target: PathLike) -> str:
    folder = os.path.dirname(as_destination(os.path.join(as_path(target), "model")))
    if folder.endswith((SUFFIX, INDEX_SUFFIX)) or files.storage_for(folder).is_file(folder):
        raise errors.InvalidArgumentError(
            f"with --max-shard-size the target is a folder, and {folder} names a file: "
            f"try {os.path.dirname(folder)}"
        )
    for file in source.files():
        # The source's file may be a link in the folder, or a link to a file there.
        for home, name in map(os.path.split, (file, _canonical(file))):
            if exporting.may_replace(name) and _canonical(home) == _canonical(folder):
                raise _would_replace(source, folder)
    return folder


def _check_target(source: Reader, path: str, file: str) -> None:
    if path.endswith(INDEX_SUFFIX):
        raise errors.InvalidArgumentError(
            f"{path} would be an index of shards: name the target {os.path.dirname(path)}, and add "
            "--max-shard-size 5GB"
        )
    if files.storage_for(path).is_directory(path):
        raise errors.InvalidArgumentError(
            f"{path} is a directory: name the target {os.path.join(path, 'ckpt')} for a bundle, "
            f"or {os.path.join(path, 'model' + SUFFIX)}, or add --max-shard-size 5GB"
        )
    if {_canonical(path), _canonical(file)} & set(map(_canonical, source.files())):
        raise _would_replace(source, path)


def _canonical(path: str) -> str:
    return files.storage_for(path).canonical(path)


def _would_replace(source: Reader, path: str) -> errors.Error:
    return errors.InvalidArgumentError(
        f"writing {path} would replace the source, {source.path}: choose another target"
    )


def _obstacle_in_bundle(name: str, info: TensorInfo) -> str | None:
    if isinstance(info.dtype, Opaque):
        return f"only TensorFlow can write a {info.dtype}"
    try:
        is_usable = tensor_slices.decode_name(tensor_slices.encode_name(name)) == name
    except UnicodeEncodeError:
        is_usable = False
    return None if is_usable and name[:1] not in ("", "\0") else "a bundle cannot hold this name"
