"""Turns a parsed pickle into named leaves, as podslice would have saved the same nest.

`_BUILDERS` is the fixed list of what a pickle may name. Anything else is a leaf that raises.
"""

import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cluster.checkpoint.formats.bundle.tensor_slices import check_shape
from cluster.checkpoint.formats.torch import views
from cluster.checkpoint.formats.torch.pickles import DICT, Global, Object, Persistent, kind_of
from cluster.checkpoint.formats.torch.ranges import FAULTS, detached
from cluster.checkpoint.formats.torch.records import Record, Tensor
from cluster.checkpoint.leaves import plain_values
from cluster.checkpoint.pieces.data_in import blame, damaged
from cluster.core import dtypes, nests
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import (
    Error,
    UnimplementedError,
)

MAX_ITEMS = 1_000_000  # of a nest, with a shared part counted each time that it appears
MAX_NEST_BYTES = 512 << 20  # of its names and of the values in its pickle, likewise
MAX_EXPANDED_BYTES = 1 << 30  # of a tensor that is larger than its storage
_WORK_PER_BYTE = 8  # an honest pickle spends at least one byte on each item or byte that it holds
_MAX_RANK = 64
_MAX_KEY_PARTS, _MAX_KEY_PART = 16, 1000

_STORAGES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    # Quantized tensors are not read, but a legacy file's later storages lie after theirs.
    **dict.fromkeys(["QInt8", "QUInt8", "QUInt4x2", "QUInt2x4"], "uint8"),
    "QInt32": "int32",
}
_STORAGE = re.compile(r"torch\.(?:cuda\.|storage\.)?_?(\w+)Storage")
_DTYPES = {
    *_STORAGES.values(),
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
}
_NUMPY_CODE = re.compile("b1|[iu][1248]|f[248]|c8|c16")
_PLAIN_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
_CURE = "save it again as dicts and lists of dense tensors, numbers and strings"


class Branch(NamedTuple):
    children: list[tuple[str, Any]]
    items: int
    nbytes: int


Leaf: TypeAlias = Tensor | Array | Error
Tree: TypeAlias = Branch | Leaf | None


class StorageId(NamedTuple):
    key: str
    dtype: np.dtype[Any]
    elements: int
    start: int  # of a view of the storage, which PyTorch had before 1.0


def storage_id(reference: Any) -> StorageId:
    """Raises ValueError unless it refers to a storage of a known type."""
    match reference:
        case Persistent(("storage", Global(kind), str(key), _, count, *view)) if len(view) < 2:
            known = _STORAGE.fullmatch(kind)
            if not known or known[1] not in _STORAGES:
                raise ValueError(f"it has a storage of the unknown type {kind}")
            match view:
                case [] | [None]:
                    start = 0
                case [(_, start, _)]:
                    pass
                case _:
                    start = -1
            count, start = sizes((count, start))
            return StorageId(key, dtypes.as_array_dtype(_STORAGES[known[1]]), count, start)
    raise ValueError("it refers to a storage in an unknown way")


def dtype_of(node: Any, file: str) -> np.dtype[Any]:
    if not isinstance(node, Global):
        raise ValueError(f"it has a {kind_of(node)} for a dtype")
    if (name := node.name.removeprefix("torch.")) not in _DTYPES:
        raise unread(file, f"a tensor of {node.name}", "convert it to another dtype with PyTorch")
    return dtypes.as_array_dtype(name)


def sizes(node: Any) -> Shape:
    """A tuple or a torch.Size of numbers that may be sizes. Raises ValueError for anything else."""
    match node:
        case tuple(found) | Object("torch.Size", (tuple(found),)) if len(found) <= _MAX_RANK:
            if all(type(each) is int and 0 <= each < 1 << 63 for each in found):
                return found
    raise ValueError("it has an impossible size, offset or stride")


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except ValueError:
        raise ValueError(f"no array has shape {shape}") from None


def unread(file: str, what: str, cure: str = _CURE) -> Error:
    message = f"{file} stores it as {what}, which podslice leaves unread. If you need it, {cure}"
    return blame(UnimplementedError(message), file)


def branch(children: Iterable[tuple[str, Any]], file: str) -> Branch | Error:
    """A node with these children. Past the limits, the largest of them are left unread."""
    kept = [(key, child) for key, child in children if child is not None]
    loads = [_load(key, child) for key, child in kept]
    items, nbytes = 1 + sum(count for count, _ in loads), sum(size for _, size in loads)
    if items > MAX_ITEMS or nbytes > MAX_NEST_BYTES:
        too_large = _too_large(file)
        shares = [max(count / MAX_ITEMS, size / MAX_NEST_BYTES) for count, size in loads]
        for at in sorted(range(len(kept)), key=lambda at: -shares[at]):
            kept[at] = kept[at][0], too_large
            count, size = _load(*kept[at])
            items, nbytes = items + count - loads[at][0], nbytes + size - loads[at][1]
            if items <= MAX_ITEMS and nbytes <= MAX_NEST_BYTES:
                break
        else:
            return too_large
    return Branch(kept, items, nbytes)


def _load(key: str, child: Any) -> tuple[int, int]:
    """The items and bytes that it adds to its parent."""
    count, size = (child.items, child.nbytes) if isinstance(child, Branch) else (1, 0)
    if isinstance(child, np.ndarray):
        size = len(child.item()) if child.dtype == dtypes.STRING else child.nbytes
    return count, size + count * (len(key) + 1)


def _too_large(file: str) -> Error:
    what = f"a nest past the limit of {MAX_ITEMS:,} items or {MAX_NEST_BYTES:,} bytes in all"
    return unread(file, what, "save long lists as tensors")


def named(root: Branch, file: str) -> dict[str, Any]:
    """The leaves by their stored names."""
    found: dict[str, Any] = {}
    waiting = list(root.children)
    while waiting:
        name, node = waiting.pop()
        if isinstance(node, Branch):
            waiting += [(nests.name_of((name, key)), child) for key, child in node.children]
            continue
        if (shown := name.encode(errors="backslashreplace").decode() or "''") != name:
            name, node = shown, unread(file, "a leaf with no valid name", "rename it")
        if name in found:
            node = unread(file, "several leaves with one name", "rename all but one")
        found[name] = node
    return found


def tree_of(root: Any, pickle_bytes: int, file: str, records: Mapping[str, Record | Error]) -> Tree:
    """`records` are the file's storages, by key."""
    return _Converter(pickle_bytes, file, records).tree(root)


class _Converter:
    def __init__(self, pickle_bytes: int, file: str, records: Mapping[str, Record | Error]) -> None:
        self._file, self._records = file, records
        self._work = _WORK_PER_BYTE * pickle_bytes
        self._trees: dict[int, Tree] = {}  # by the id of a node, which the root keeps alive
        self._open: set[int] = set()

    def tree(self, node: Any) -> Tree:
        if id(node) in self._trees:
            return self._trees[id(node)]
        if id(node) in self._open:
            return unread(self._file, "a container that holds itself")
        if len(self._open) > nests.MAX_DEPTH:
            return unread(self._file, f"a nest over {nests.MAX_DEPTH} levels deep")
        self._open.add(id(node))
        try:
            tree = self._convert(node)
        except FAULTS as error:
            tree = detached(error)
        except ValueError as error:
            tree = damaged(self._file, error)
        self._open.remove(id(node))
        self._trees[id(node)] = tree
        return tree

    def _convert(self, node: Any) -> Tree:
        match node:
            case None:
                return None
            case list() | tuple():
                return self._branch(len(node), enumerate(node))
            case Object(kind) if kind in _BUILDERS:
                return _BUILDERS[kind](self, node)
            case Object() | Global() | Persistent():
                raise self._unread(node)
        return plain_values.to_array(node)

    def _unread(self, node: Any) -> Error:
        return unread(self._file, f"a pickled {kind_of(node)}")

    def _spend(self, work: int) -> None:
        """Many small calls could each be passed the same large argument."""
        self._work -= work
        if self._work < 0:
            raise damaged(self._file, "its pickle unpacks the same values again and again")

    def _branch(self, count: int, pairs: Iterable[tuple[Any, Any]]) -> Tree:
        self._spend(count)
        if count >= MAX_ITEMS:
            return _too_large(self._file)
        return branch((self._child(*pair) for pair in pairs), self._file)

    def _child(self, key: Any, value: Any) -> tuple[str, Tree]:
        parts = key if type(key) is tuple and len(key) <= _MAX_KEY_PARTS else (key,)
        if type(key) is str or all(map(_is_short, parts)):
            return str(key), self.tree(value)
        return f"<{kind_of(key)}>", unread(self._file, f"an item whose key is a {kind_of(key)}")

    def mapping(self, node: Object) -> Tree:
        items = node.items
        match node.kind, node.args:
            case "collections.Counter", (Object("builtins.dict", items=items),):
                pass
            case "collections.OrderedDict", (list(pairs),):  # as Python 2 wrote it
                self._spend(len(pairs))
                if not all(type(pair) is list and len(pair) == 2 for pair in pairs):
                    raise self._unread(node)
                items = [each for pair in pairs for each in pair]
            case kind, args if args and kind != "collections.defaultdict":
                raise self._unread(node)
        if len(items) % 2:
            raise ValueError("its pickle has a key with no value")
        rest = iter(items)
        return self._branch(len(items) // 2, zip(rest, rest, strict=True))

    def size(self, node: Object) -> Tree:
        found = sizes(node)
        return self._branch(len(found), enumerate(found))

    def deque(self, node: Object) -> Tree:
        items = [self.tree(item) for item in node.items]
        if node.args[:1] in ((), ((),)) and all(map(_is_number, items)):
            return np.array(items)
        raise self._unread(node)

    def complex(self, node: Object) -> Tree:
        match node.args:
            case float(real), float(imaginary):
                return np.array(complex(real, imaginary))
        raise self._unread(node)

    def string(self, node: Object) -> Tree:
        return plain_values.to_array(self._bytes(node))

    def bytearray(self, node: Object) -> Tree:
        if len(node.args) > 1:
            raise self._unread(node)
        return np.frombuffer(self._bytes(node.args[0]) if node.args else b"", np.uint8)

    def _bytes(self, node: Any) -> bytes:
        match node:
            case Object("builtins.bytes", ()):
                return b""
            case Object("_codecs.encode", (str(text), "latin1")):
                self._spend(len(text))
                return text.encode("latin1")
            case bytes() | bytearray() | str():  # Python 2's bytes may have passed for text
                self._spend(len(node))
                return node.encode() if isinstance(node, str) else bytes(node)
        raise self._unread(node)

    def numpy(self, node: Object) -> Tree:
        match node.kind.rpartition(".")[2], node.args, node.state:
            case "_reconstruct", (Global("numpy.ndarray"), _, _), (_, shape, kind, by_column, data):
                pass
            case "_frombuffer", (data, kind, shape, "C" | "F" as order), None:
                by_column = order == "F"
            case "scalar", (kind, data), None:
                shape, by_column = (), False
            case _:
                raise self._unread(node)
        match kind:
            case Object("numpy.dtype", (str(code), _, _), (_, "<" | ">" | "|" as order, *_)) if (
                _NUMPY_CODE.fullmatch(code)
            ):
                flat = np.frombuffer(self._bytes(data), order + code)
                array = flat.reshape(sizes(shape), order="F" if by_column is True else "C")
                return dtypes.as_array(array)
        raise unread(self._file, "a NumPy array of something other than plain numbers")

    def tensor(self, node: Object) -> Tree:
        return self._tensor(node.kind, node.args)

    def _tensor(self, function: str, args: tuple[Any, ...]) -> Tree:
        match function.removeprefix("torch._utils._rebuild_tensor"), args:
            case "", (reference, offset, shape, strides):
                dtype, rest = None, list[Any]()
            case "_v2", (reference, offset, shape, strides, _, _, *rest):
                dtype = None
            case "_v3", (reference, offset, shape, strides, _, _, kind, *rest):
                dtype = dtype_of(kind, self._file)
            case _:
                raise unread(self._file, f"a pickled {function}")
        storage = storage_id(reference)
        dtype = storage.dtype if dtype is None else dtype
        shape, strides, (offset,) = check_shape(sizes(shape)), sizes(strides), sizes((offset,))
        if not math.prod(shape):
            return empty(shape, dtype)
        if len(shape) != len(strides):
            raise ValueError(f"a tensor of shape {shape} has the strides {strides}")
        strides = tuple(step if size > 1 else 0 for size, step in zip(shape, strides, strict=True))
        view = views.Strided(dtype, shape, storage.start + offset, strides, *self._flags(rest))
        return self._stored(view, storage)

    def _flags(self, rest: list[Any]) -> tuple[bool, bool]:
        """Whether the values are the conjugates, and the negatives, of those in the storage."""
        match rest:
            case [] | [None]:
                return False, False
            case [Object("builtins.dict", items=items)] if len(items) in (0, 2, 4):
                keys, values = items[::2], items[1::2]
                if all(key in ("conj", "neg") for key in keys) and all(v is True for v in values):
                    return "conj" in keys, "neg" in keys
        raise unread(self._file, "a tensor with a device's own metadata")

    def _stored(self, view: views.Strided, storage: StorageId) -> Tree:
        if (record := self._records.get(storage.key)) is None:
            raise ValueError(f"it lacks the storage {reprlib.repr(storage.key)}")
        if isinstance(record, Error):
            return record
        size = record.extent.size
        start, span = view.span(tuple((0, length) for length in view.shape))
        if size != storage.elements * storage.dtype.itemsize or start + span > size:
            raise ValueError(f"a tensor of shape {view.shape} does not fit its {size:,} bytes")
        if view.negated and view.dtype == bool:
            raise ValueError("it has a negated tensor of bool")
        if view.nbytes > max(span, MAX_EXPANDED_BYTES) or (
            span > views.WINDOW_BYTES and view.interleaves
        ):
            what = "a large view that repeats its elements"
            raise unread(self._file, what, "save its .contiguous() with PyTorch")
        return Tensor(record, view)

    def parameter(self, node: Object) -> Tree:
        if not node.args:
            raise self._unread(node)
        return self.tree(node.args[0])

    def subclass(self, node: Object) -> Tree:
        """A tensor with attributes, or of a subclass, which may give its bytes another meaning."""
        match node.args:
            case Global(function), Global(kind), tuple(args), _ if kind in _PLAIN_TENSORS:
                return self._tensor(function, args)
            case _, kind, _, _:
                raise self._unread(kind)
        raise self._unread(node)

    def from_device(self, node: Object) -> Tree:
        """A tensor that was on a device with no storages, such as a TPU."""
        match node.args:
            case data, kind, _, _:
                tree, dtype = self.tree(data), dtype_of(kind, self._file)
                if isinstance(tree, Error) or (
                    isinstance(tree, Tensor) and tree.view.dtype == dtype
                ):
                    return tree
                if isinstance(tree, np.ndarray) and tree.dtype == dtype:
                    return tree
                if isinstance(tree, np.ndarray) and (tree.dtype, dtype.name) == _WIDENED:
                    self._spend(tree.size)
                    with np.errstate(all="ignore"):
                        return tree.astype(dtype)
        raise self._unread(node)


def _is_short(key: Any) -> bool:
    if isinstance(key, str):
        return len(key) <= _MAX_KEY_PART
    return key.bit_length() <= _MAX_KEY_PART if isinstance(key, int) else type(key) in _KEYS


def _is_number(tree: Tree) -> bool:
    return isinstance(tree, np.ndarray) and not tree.ndim and tree.dtype != dtypes.STRING


_KEYS = (float, type(None))
_WIDENED = (np.dtype(np.float32), "bfloat16")  # for NumPy's sake
_BUILDERS: dict[str, Callable[[_Converter, Object], Tree]] = {
    DICT: _Converter.mapping,
    "collections.OrderedDict": _Converter.mapping,
    "collections.defaultdict": _Converter.mapping,
    "collections.Counter": _Converter.mapping,
    "collections.deque": _Converter.deque,
    "builtins.complex": _Converter.complex,
    "builtins.bytes": _Converter.string,
    "_codecs.encode": _Converter.string,
    "builtins.bytearray": _Converter.bytearray,
    "numpy.core.multiarray._reconstruct": _Converter.numpy,
    "numpy.core.multiarray.scalar": _Converter.numpy,
    "numpy.core.numeric._frombuffer": _Converter.numpy,
    "torch.Size": _Converter.size,
    "torch._utils._rebuild_tensor": _Converter.tensor,
    "torch._utils._rebuild_tensor_v2": _Converter.tensor,
    "torch._utils._rebuild_tensor_v3": _Converter.tensor,
    "torch._utils._rebuild_parameter": _Converter.parameter,
    "torch._utils._rebuild_parameter_with_state": _Converter.parameter,
    "torch._tensor._rebuild_from_type": _Converter.subclass,
    "torch._tensor._rebuild_from_type_v2": _Converter.subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _Converter.from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _Converter.from_device,
}
