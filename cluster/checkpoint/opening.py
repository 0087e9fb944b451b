"""Finds the checkpoint that a path means."""

import logging
import os
import re
from contextlib import closing

from cluster.checkpoint.directory.state_file import STATE_FILE, StateFile, read_state
from cluster.checkpoint.formats.bundle.names import index_file, prefix_of
from cluster.checkpoint.formats.foreign import find_foreign, is_torch_file
from cluster.checkpoint.formats.registry import DIRECTORY_FORMATS, FORMATS
from cluster.checkpoint.formats.safetensors.reader import INDEX_SUFFIX, SUFFIX, SafetensorsReader
from cluster.checkpoint.reader import Reader
from cluster.core.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
)
from cluster.storage.buckets import ReplacedError
from cluster.storage.files import URL, storage_for
from cluster.storage.paths import PathLike, as_path

log = logging.getLogger("podslice")
MAX_RACES = 10
_SAVED_MODEL_FILES = {"saved_model.pb", "saved_model.pbtxt"}
_SAFETENSORS_SHARD = re.compile(r"-\d+-of-0*(?:[2-9]|[1-9]\d+)\.safetensors$")


def open(path: PathLike) -> Reader:
    """Opens a checkpoint for reading.

    `path` is a bundle's prefix, index or data file; a V1 file or wildcard; a safetensors or
    torch.save file, or an index of those; or a directory that holds a `checkpoint` state file, a
    SavedModel, such files, or a checkpoint of Orbax's or PyTorch's.
    """
    path = as_path(path)
    try:
        return _open(path)
    except DataLossError as error:
        if (found := find_foreign(path)) and found.path == path:
            error.args = (f"{error}. It is {found.kind}",)
        raise


def _open(path: str) -> Reader:
    storage = storage_for(path)
    if storage.is_directory(path) and not storage.is_file(index_file(path)):
        return _open_directory(path)
    if reader := _open_files(path):
        return reader
    raise NotFoundError(
        f"there is no checkpoint at {path}: {index_file(prefix_of(path) or path)} does not exist. "
        + _suggestion(os.path.dirname(path))
    )


def _open_files(path: str) -> Reader | None:
    is_stale = storage_for(path).is_file(index_file(path)) and _file_is_newer(path)
    for name, find in FORMATS.items():
        try:
            if not (is_stale and name == "bundle") and (reader := find(path)):
                return reader
        except DataLossError:
            if name == "V1":
                from cluster.checkpoint.formats.torch.finding import refuse_misnamed

                refuse_misnamed(path)
                _point_to_foreign(path)
            raise
        if prefix_of(path):  # a bundle's file, whose index is missing
            break
    return None


def _file_is_newer(path: str) -> bool:
    """Whether another format's file at `path` came after the bundle that has the same name."""
    storage, index = storage_for(path), index_file(path)
    if not (
        storage.is_file(path) if path.endswith((SUFFIX, INDEX_SUFFIX)) else is_torch_file(path)
    ):
        return False
    cure = f"Open {index} for the bundle, and delete whichever is out of date"
    with closing(storage.open(path)) as file, closing(storage.open(index)) as bundle:
        match file.version, bundle.version:
            case (_, int(file_time)), (_, int(bundle_time)):  # a disk's: size and time of change
                newer = "file" if file_time >= bundle_time else "bundle"
                log.warning(
                    "%s is a file and a bundle; reading the newer %s. %s", path, newer, cure
                )
                return newer == "file"
    raise FailedPreconditionError(f"{path} is both a file and a bundle's prefix. {cure}")


def _point_to_foreign(path: str) -> None:
    """For a path that opens nothing, but is in or around another tool's checkpoint."""
    if (found := find_foreign(path)) and found.path != path:
        verb = "holds" if storage_for(path).is_directory(path) else "is"
        raise InvalidArgumentError(f"{path} {verb} {found.kind}: open {found.path}") from None


def _open_directory(directory: str) -> Reader:
    names = storage_for(directory).names_in(directory)
    if _SAVED_MODEL_FILES.intersection(names):
        if reader := _open_files(os.path.join(directory, "variables", "variables")):
            return reader
        raise NotFoundError(
            f"the SavedModel in {directory} has no variables/variables.index: "
            "it has no variables, or was not copied whole"
        )
    has_safetensors = any(name.endswith((SUFFIX, INDEX_SUFFIX)) for name in names)
    is_native = has_safetensors or any(name.endswith(".index") for name in names)
    try:
        state = read_state(directory)
    except DataLossError:
        # Orbax's older items have a binary file of that name.
        if not is_native and (reader := _claim(directory, names)):
            return reader
        raise
    if state:
        return _open_latest(directory, state)
    if not has_safetensors and (reader := _claim(directory, names)):
        return reader
    if not is_native:
        _point_to_foreign(directory)
    return SafetensorsReader(os.path.join(directory, _choose_safetensors(directory, names)))


def _claim(directory: str, names: list[str]) -> Reader | None:
    for find in DIRECTORY_FORMATS.values():
        if reader := find(directory, names):
            return reader
    return None


def _open_latest(directory: str, state: StateFile) -> Reader:
    """Retention removes a checkpoint only after the state file has named a newer one."""
    for _ in range(MAX_RACES):
        try:
            return _open_named(directory, state.latest)
        except (NotFoundError, ReplacedError) as error:
            now = read_state(directory) or state
            if now.latest == state.latest and isinstance(error, NotFoundError):
                raise
            state = now
    raise UnavailableError(
        f"the latest checkpoint in {directory} was removed as it was opened, {MAX_RACES} times in "
        "a row: raise the `keep` of the job that saves there"
    )


def _open_named(directory: str, stored: str) -> Reader:
    latest = stored if URL.match(stored) else os.path.join(directory, stored)
    places = [latest]
    if latest == stored:
        # TensorFlow often stores absolute paths, which a moved or copied directory outlives.
        places.insert(0, os.path.join(directory, os.path.basename(latest)))
    for place in places:
        if reader := _open_files(place):
            return reader
    raise NotFoundError(
        f"{os.path.join(directory, STATE_FILE)} names {latest}, which does not exist. "
        + _suggestion(directory)
    )


def _choose_safetensors(directory: str, names: list[str]) -> str:
    for usual in ("model" + SUFFIX, "model" + INDEX_SUFFIX):  # the order that transformers uses
        if usual in names:
            return usual
    visible = [name for name in names if not name.startswith(".")]
    found = [name for name in visible if name.endswith(INDEX_SUFFIX)]
    found = found or [name for name in visible if name.endswith(SUFFIX)]
    if not found:
        raise NotFoundError(
            f"{directory} has no `{STATE_FILE}` file, SavedModel or safetensors, and nothing of "
            "Orbax's or PyTorch's. " + _suggestion(directory)
        )
    if any(map(_SAFETENSORS_SHARD.search, found)):
        raise NotFoundError(
            f"{directory} has shards of safetensors but no *{INDEX_SUFFIX}: fetch that file too"
        )
    if len(found) > 1:
        raise InvalidArgumentError(f"{directory} holds {', '.join(found[:5])}: open one by name")
    return found[0]


def _suggestion(directory: str) -> str:
    storage = storage_for(directory)
    names = storage.names_in(directory) if storage.is_directory(directory) else []
    prefixes = [name.removesuffix(".index") for name in names if name.endswith(".index")]
    if not prefixes:
        return "Check the path"
    return f"Prefixes in {directory} include {', '.join(prefixes[-5:])}"
