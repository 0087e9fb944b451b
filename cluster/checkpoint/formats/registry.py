"""The formats that podslice reads. A new one is a new row."""

from collections.abc import Callable

from cluster.checkpoint.formats import tf_v1
from cluster.checkpoint.formats.bundle import reader as bundle
from cluster.checkpoint.formats.orbax import reader as orbax
from cluster.checkpoint.formats.safetensors import reader as safetensors
from cluster.checkpoint.formats.torch import finding as torch
from cluster.checkpoint.reader import Reader

# Each gives the checkpoint at a path, or None if it has none there. The first to find one wins.
FORMATS: dict[str, Callable[[str], Reader | None]] = {
    "bundle": bundle.find,
    "safetensors": safetensors.find,
    "torch": torch.find,
    "V1": tf_v1.find,  # last, since its files have no suffix
}

# The same for a directory that has no state file and no safetensors, given the names in it.
DIRECTORY_FORMATS: dict[str, Callable[[str, list[str]], Reader | None]] = {
    "orbax": orbax.find,
    "torch": torch.find_in,
}
