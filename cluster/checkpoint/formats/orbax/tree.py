"""An item's _METADATA, which lists the leaves of its pytree, and its _strings.json.

    {"tree_metadata": {ANY: {"key_metadata": [{"key": "params"}, {"key": "w"}],
                             "value_metadata": {"value_type": "jax.Array",
                                                "skip_deserialize": false}}},
     "use_ocdbt": true, "use_zarr3": false, "store_array_data_equal_to_fill_value": true}

A leaf is stored under its keys joined by dots, so only this file has the keys themselves.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from cluster.checkpoint.pieces.data_in import damaged
from cluster.core.errors import UnimplementedError
from cluster.core.nests import MAX_DEPTH


class Kind(Enum):
    ARRAY = auto()
    STRING = auto()
    EMPTY = auto()  # None or an empty container, which podslice does not store
    OTHER = auto()


_KINDS = {
    **dict.fromkeys(["jax.Array", "np.ndarray", "scalar"], Kind.ARRAY),
    "string": Kind.STRING,
    **dict.fromkeys(["None", "Dict", "List", "Tuple", "NamedTuple"], Kind.EMPTY),
}
_FLAGS = ("use_ocdbt", "use_zarr3", "store_array_data_equal_to_fill_value")


class TreeLeaf(NamedTuple):
    keys: tuple[str, ...]
    value_type: str
    is_aggregated: bool  # into the msgpack file of Orbax's early versions

    @property
    def kind(self) -> Kind:
        return _KINDS.get(self.value_type, Kind.OTHER)

    @property
    def stored_name(self) -> str:
        return ".".join(self.keys)


@dataclass(frozen=True, slots=True)
class Tree:
    leaves: list[TreeLeaf]
    use_ocdbt: bool | None  # None if it does not say
    use_zarr3: bool
    stores_every_chunk: bool  # or else one that equals the fill value may have been left out


def parse_tree(document: dict[str, Any], path: str) -> Tree:
    if "tree_metadata" not in document:
        raise UnimplementedError(
            f"{path} has no tree_metadata, so this Orbax checkpoint is of a form that podslice "
            "does not read: restore it with Orbax, and save it again with a recent one"
        )
    if not isinstance(entries := document["tree_metadata"], dict):
        raise damaged(path, "its tree_metadata is not an object")
    ocdbt, zarr3, every_chunk = flags = [document.get(flag) for flag in _FLAGS]
    if not all(isinstance(flag, bool | None) for flag in flags):
        raise damaged(path, f"one of {', '.join(_FLAGS)} is neither true nor false")
    leaves = [_leaf(label, entry, path) for label, entry in entries.items()]
    kept = [leaf for leaf in leaves if leaf.kind is not Kind.EMPTY]
    return Tree(kept, ocdbt, bool(zarr3), bool(every_chunk))


def _leaf(label: str, entry: Any, path: str) -> TreeLeaf:
    match entry:
        case {
            "key_metadata": list(levels),
            "value_metadata": {"value_type": str(kind), "skip_deserialize": bool(is_skipped)},
        } if len(levels) <= MAX_DEPTH:
            keys: list[Any] = [each.get("key") if type(each) is dict else None for each in levels]
            if all(type(key) is str for key in keys):
                return TreeLeaf(tuple(keys), kind, is_skipped)
    raise damaged(path, f"its entry for {label[:300]!a} is malformed")


def string_in(strings: Any, leaf: TreeLeaf, path: str) -> bytes:
    """Orbax takes the stored name for a JSON pointer, in which `/` and `~` are special."""
    for token in leaf.stored_name.split("/"):
        key = token.replace("~1", "/").replace("~0", "~")
        strings = strings.get(key) if isinstance(strings, dict) else None
    if not isinstance(strings, str):
        raise damaged(path, "it lacks this string")
    return strings.encode(errors="surrogatepass")
