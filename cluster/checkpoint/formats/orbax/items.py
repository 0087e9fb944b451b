"""Reads the metadata of a step's items, and names their leaves as podslice names a state's."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TypeAlias, TypeVar

from cluster.checkpoint.formats.orbax import documents, runs
from cluster.checkpoint.formats.orbax.arrays import StoredArray, lacking
from cluster.checkpoint.formats.orbax.ocdbt import MANIFEST
from cluster.checkpoint.formats.orbax.stores import Database, Folder, Store
from cluster.checkpoint.formats.orbax.tree import Kind, Tree, TreeLeaf, parse_tree, string_in
from cluster.checkpoint.formats.orbax.zarr import UnsupportedError, Zarr, parse_zarr
from cluster.checkpoint.pieces.data_in import damaged, open_file
from cluster.checkpoint.pieces.threads import run_all
from cluster.core import nests
from cluster.core.errors import DataLossError, Error, NotFoundError, UnimplementedError

T = TypeVar("T")
# A string is its bytes. A leaf that cannot be read is its error, so that the others still can be.
Leaf: TypeAlias = StoredArray | bytes | Error

# What Orbax calls the item of a save that was given one pytree: v0, v1, and v1 at first.
USUAL_ITEMS = ("default", "state", "pytree")
MAX_ITEMS = 1000
_TREE, _STRINGS = "_METADATA", "_strings.json"
_JSON_FILES = ("metadata", "data.json")
_METRICS = "metrics"  # the item, and the file in it, by which Orbax ranks its steps
_WRAPPERS = {"jax_random_key": "ArrayCheckpointHandler", "np_random_key": ""}  # to their handlers
_CURE = "restore it with Orbax, and save it with podslice"


@dataclass(slots=True)
class Item:
    leaves: list[tuple[nests.Path, Leaf]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # but for those of its arrays


@dataclass(frozen=True, slots=True)
class Contents:
    leaves: dict[str, Leaf]
    files: list[str]
    root_item: str | None  # the item whose name is left out of its leaves' names


def read_contents(folder: str, names: list[str]) -> Contents:
    """Of a step or an item, whose entries are `names`."""
    step_file = os.path.join(folder, runs.STEP_METADATA)
    files = [step_file] if runs.STEP_METADATA in names else []
    handlers = documents.read_object(step_file).get("item_handlers") if files else None
    root: str | None
    if isinstance(handlers, dict) or (handlers is None and not _is_item(folder, names)):
        items = _read_items(folder, handlers or dict.fromkeys(_folders(folder, names)))
        root = next((name for name in USUAL_ITEMS if [name] == list(items)), None)
    else:
        root = USUAL_ITEMS[0] if files else os.path.basename(folder)
        items = {root: _read_item(folder, names, handlers)}
    if not items:
        raise damaged(folder, "it has no item")
    leaves: dict[str, Leaf] = {}
    for item_name, item in items.items():
        files += item.files
        for path, leaf in item.leaves:
            name = nests.name_of(path if item_name == root else (item_name, *path)) or item_name
            if name in leaves:
                leaf = UnimplementedError(f"two leaves in {folder} have this name: {_CURE}")
            leaves[name] = leaf
    return Contents(leaves, files, root)


def _is_item(folder: str, names: list[str]) -> bool:
    markers = runs.ITEM_MARKERS.union(_WRAPPERS)
    return bool(markers.intersection(names)) or (
        _only_file(names) in _JSON_FILES and not _folders(folder, names)
    )


def _folders(folder: str, names: list[str]) -> list[str]:
    """For a step that does not list its items."""
    likely = [name for name in names if "." not in name and not name.startswith("_")]
    inner = _for_each_item(folder, likely, lambda name: runs.entries(os.path.join(folder, name)))
    return [name for name in likely if inner[name]]


def _read_items(step: str, handlers: dict[str, object]) -> dict[str, Item]:
    def read(name: str) -> Item | None:
        if not (names := runs.entries(folder := documents.within(step, name))):
            raise damaged(step, f"it lacks its item {name!r}")
        is_ranking = name == _only_file(names) == _METRICS
        return None if is_ranking else _read_item(folder, names, handlers[name])

    return {name: item for name, item in _for_each_item(step, handlers, read).items() if item}


def _for_each_item(step: str, names: Iterable[str], work: Callable[[str], T]) -> dict[str, T]:
    if len(names := list(names)) > MAX_ITEMS:
        raise damaged(step, f"it has {len(names):,} items, and the limit is {MAX_ITEMS:,}")
    results = run_all([partial(work, name) for name in names], runs.REQUESTS)
    return dict(zip(names, results, strict=True))


def _only_file(names: list[str]) -> str | None:
    own = set(names) - runs.STEP_MARKERS - {runs.COMMIT_FILE}
    return own.pop() if len(own) == 1 else None


def _read_item(folder: str, names: list[str], handler: object) -> Item:
    kind = handler.rpartition(".")[2] if isinstance(handler, str) else ""
    if _TREE in names:
        item = _read_pytree(folder, names)
        if kind == "ArrayCheckpointHandler":  # which puts its one array in a dict
            item.leaves = [((), leaf) for _, leaf in item.leaves]
        return item
    if wrapper := next((name for name in _WRAPPERS if name in names), None):
        inner = os.path.join(folder, wrapper)
        return _read_item(
            inner, [n for n in runs.entries(inner) if n != wrapper], _WRAPPERS[wrapper]
        )
    if (file := _only_file(names)) and (file in _JSON_FILES or kind.startswith("Json")):
        text = documents.read_document(path := os.path.join(folder, file))
        documents.parse(text, path)
        return Item([((), text)], [path])
    if "checkpoint" in names:
        raise UnimplementedError(f"{folder} is from an Orbax that wrote no {_TREE} yet: {_CURE}")
    is_known = kind.startswith(("PyTree", "Standard", "Array", "Json"))
    if is_known or runs.ITEM_MARKERS.intersection(names):
        raise damaged(folder, f"it lacks its {'JSON' if kind.startswith('Json') else _TREE} file")
    by = f"by {kind}, " if kind else ""
    reason = f"{folder} was written {by}in a form that only Orbax's handler knows: {_CURE}"
    return Item([((), UnimplementedError(reason))])


def _read_pytree(folder: str, names: list[str]) -> Item:
    path = os.path.join(folder, _TREE)
    with open_file(path) as source:
        version = source.version
    tree = parse_tree(documents.read_object(path), path)
    item, wanted = Item(files=[path]), {Kind.ARRAY: list[TreeLeaf](), Kind.STRING: []}
    uses = Counter((leaf.kind, leaf.stored_name) for leaf in tree.leaves)
    for leaf in tree.leaves:
        if leaf.kind not in wanted or leaf.is_aggregated:
            how = "in msgpack" if leaf.is_aggregated else f"as a {leaf.value_type[:200]!a}"
            item.leaves.append((leaf.keys, UnimplementedError(f"{folder} has it {how}: {_CURE}")))
        elif uses[leaf.kind, leaf.stored_name] > 1:
            reason = f"Orbax wrote two leaves over each other, as {leaf.stored_name!r}"
            item.leaves.append((leaf.keys, damaged(folder, reason)))
        else:
            wanted[leaf.kind].append(leaf)
    if wanted[Kind.STRING]:
        item.files.append(file := os.path.join(folder, _STRINGS))
        strings = cache(partial(documents.read_object, file))
        for leaf in wanted[Kind.STRING]:
            item.leaves.append(
                (leaf.keys, _attempt(lambda at: string_in(strings(), at, file), leaf))
            )
    if wanted[Kind.ARRAY]:
        use_ocdbt = MANIFEST in names if tree.use_ocdbt is None else tree.use_ocdbt
        store = Database(folder) if use_ocdbt else Folder(folder, path, version)
        item.leaves += _read_arrays(store, tree, wanted[Kind.ARRAY])
    return item


def _read_arrays(
    store: Store, tree: Tree, leaves: list[TreeLeaf]
) -> Iterator[tuple[nests.Path, Leaf]]:
    file = "zarr.json" if tree.use_zarr3 else ".zarray"
    keys = [_prefix(leaf) + file for leaf in leaves]
    descriptions = store.read(keys, None, documents.MAX_BYTES)
    parsed: dict[bytes, Zarr] = {}  # most are alike

    def array(key: str) -> StoredArray:
        if key not in descriptions:
            raise lacking(store, repr(key))
        if (zarr := parsed.get(text := bytes(descriptions[key]))) is None:
            zarr = parsed[text] = _parse_description(text, store, key)
        may_lack = zarr.fills_with_zeros and not tree.stores_every_chunk
        if isinstance(store, Database) and zarr.count > len(store) and not may_lack:
            raise lacking(store, f"most of the {zarr.count:,} chunks that {key!r} claims")
        return StoredArray(store, key.removesuffix(file), zarr, may_lack)

    return ((leaf.keys, _attempt(array, key)) for leaf, key in zip(leaves, keys, strict=True))


def _prefix(leaf: TreeLeaf) -> str:
    name = leaf.stored_name
    return name if not name or name.endswith("/") else f"{name}/"


def _parse_description(text: bytes, store: Store, key: str) -> Zarr:
    try:
        return parse_zarr(documents.parse(text, store.file_of(key)))
    except ValueError as error:
        raise damaged(store.file_of(key), f"in {key!r}, {error}") from None
    except UnsupportedError as error:
        raise UnimplementedError(f"{store.folder} stores it with {error}: {_CURE}") from None


def _attempt(read: Callable[[T], Leaf], what: T) -> Leaf:
    try:
        return read(what)
    except (DataLossError, NotFoundError, UnimplementedError) as error:
        return error.with_traceback(None)
