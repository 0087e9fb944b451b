"""The formats that podslice reads. A new one is a new row, and loads when it is first tried."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from cluster.checkpoint.reader import Reader


def _lazily(name: str) -> Callable[..., Any]:
    """Most workers open only bundles, and all of them wait for what they import."""
    return lambda *arguments: resolve_name(f"{__package__}.{name}")(*arguments)


# Each gives the checkpoint at a path, or None if it has none there. The first to find one wins.
FORMATS: dict[str, Callable[[str], Reader | None]] = {
    "bundle": _lazily("bundle.reader:find"),
    "safetensors": _lazily("safetensors.reader:find"),
    "torch": _lazily("torch.finding:find"),
    "V1": _lazily("tf_v1:find"),  # last, since its files have no suffix
}

# The same for a directory that has no state file and no safetensors, given the names in it.
DIRECTORY_FORMATS: dict[str, Callable[[str, list[str]], Reader | None]] = {
    "orbax": _lazily("orbax.reader:find"),
    "torch": _lazily("torch.finding:find_in"),
}
