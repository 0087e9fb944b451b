"""The saves that are refused for where they would go."""

import os

from cluster.checkpoint import opening
from cluster.checkpoint.foreign import is_torch_file
from cluster.checkpoint.paths import index_file
from cluster.checkpoint.safetensors_format import INDEX_SUFFIX, SUFFIX
from cluster.checkpoint.storage import storage_for
from cluster.core.errors import DataLossError, InvalidArgumentError


def check_bundle_prefix(prefix: str) -> None:
    """Refuses a name under which other tools look for a file that a bundle would not replace."""
    if prefix.endswith((SUFFIX, INDEX_SUFFIX)):
        stem = prefix.removesuffix(".index.json").removesuffix(SUFFIX)
        raise InvalidArgumentError(
            f"this would save a TensorFlow bundle, but {prefix} is a name for safetensors: "
            f"save to a prefix such as {stem}, then run `podslice ckpt convert {stem} "
            f"{stem}{SUFFIX}`; or give checkpoint.write whole arrays and the name {stem}{SUFFIX}"
        )
    if is_torch_file(prefix):
        stem = os.path.splitext(prefix)[0]
        raise InvalidArgumentError(
            f"{prefix} is a PyTorch file, which podslice cannot write, and others would go on "
            f"loading its old weights: save to another prefix, such as {stem}, or write "
            f"{stem}{SUFFIX} with checkpoint.write, which PyTorch can load"
        )


def check_empty_save(path: str) -> None:
    """Refuses to replace a checkpoint that has tensors with one that has none."""
    storage = storage_for(path)
    if not (storage.is_file(index_file(path)) or storage.is_file(path)):
        return
    try:
        if not opening.open(path).keys():
            return
    except DataLossError:
        pass  # part of it may yet be saved
    raise InvalidArgumentError(
        f"there are no tensors to save, and that would replace the checkpoint at {path}: "
        "pass the tensors, or delete its files if it should go"
    )
