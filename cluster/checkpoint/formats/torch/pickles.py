"""Parses a pickle into plain records. It imports nothing, calls nothing and hashes no key.

The standard unpickler is unsafe even with `find_class` replaced: a memo index or a length makes it
allocate gigabytes, and a nested tuple as a key overflows the C stack.
"""

import pickle
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

DICT = "builtins.dict"
_MAX_NAME = 200
_OLD_NAMES = {"__builtin__": "builtins", "numpy._core": "numpy.core"}


class TruncatedError(ValueError):
    """The bytes end before the pickle does."""


class TooLongError(Exception):
    """The pickle has more opcodes than its kind may."""


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name only."""

    name: str


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to something outside the pickle."""

    key: Any


@dataclass(eq=False, repr=False, slots=True)
class Object:
    """What calling the global `kind` would have made. Dicts and sets are these too."""

    kind: str
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)  # of a mapping: key, value, key, value


class Parsed(NamedTuple):
    root: Any
    end: int
    persistent: list[Persistent]


def _by_code(rows: dict[bytes, Any]) -> dict[int, Any]:
    return {code[0]: row for code, row in rows.items()}


def _text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _python2_string(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _long(data: bytes) -> int:
    return int.from_bytes(data, "little", signed=True)


_U8, _U16, _U32, _U64 = map(struct.Struct, ("<B", "<H", "<I", "<Q"))
# The number that follows an opcode.
_OPERANDS: dict[int, struct.Struct] = {
    **dict.fromkeys(pickle.BININT1 + pickle.BINGET + pickle.BINPUT + pickle.PROTO, _U8),
    **dict.fromkeys(pickle.SHORT_BINUNICODE + pickle.SHORT_BINBYTES + pickle.SHORT_BINSTRING, _U8),
    **dict.fromkeys(pickle.LONG1, _U8),
    **dict.fromkeys(pickle.BININT2, _U16),
    **dict.fromkeys(pickle.LONG_BINGET + pickle.LONG_BINPUT + pickle.LONG4, _U32),
    **dict.fromkeys(pickle.BINUNICODE + pickle.BINBYTES + pickle.BINSTRING, _U32),
    **dict.fromkeys(pickle.BINUNICODE8 + pickle.BINBYTES8 + pickle.BYTEARRAY8 + pickle.FRAME, _U64),
    **dict.fromkeys(pickle.BININT, struct.Struct("<i")),
    **dict.fromkeys(pickle.BINFLOAT, struct.Struct(">d")),
}
_NUMBERS = frozenset(pickle.BININT1 + pickle.BININT2 + pickle.BININT + pickle.BINFLOAT)
_GETS = frozenset(pickle.BINGET + pickle.LONG_BINGET)
_PUTS = frozenset(pickle.BINPUT + pickle.LONG_BINPUT)
# Where the number is a length: what makes a value of that many bytes.
_DECODERS: dict[int, Any] = {
    **dict.fromkeys(pickle.SHORT_BINUNICODE + pickle.BINUNICODE + pickle.BINUNICODE8, _text),
    **dict.fromkeys(pickle.SHORT_BINBYTES + pickle.BINBYTES + pickle.BINBYTES8, bytes),
    **dict.fromkeys(pickle.SHORT_BINSTRING + pickle.BINSTRING, _python2_string),
    **dict.fromkeys(pickle.LONG1 + pickle.LONG4, _long),
    **dict.fromkeys(pickle.BYTEARRAY8, bytearray),
}
(_MEMOIZE,), (_STOP,) = pickle.MEMOIZE, pickle.STOP


def parse(data: bytes, max_opcodes: int, start: int = 0) -> Parsed:
    """The pickle at `start`, of protocol 1 to 5. Raises ValueError if it is malformed."""
    machine = _Machine(data, start)
    try:
        return machine.run(max_opcodes)
    except struct.error:
        raise TruncatedError("its pickle is truncated") from None
    except LookupError:
        raise ValueError(f"its pickle makes no sense near byte {machine.at:,}") from None


def kind_of(node: Any) -> str:
    """The name of a parsed value's class, or its own name if it is a class."""
    match node:
        case Object(kind) | Global(kind) | Persistent(("module", Global(kind), *_)):
            return kind
        case Persistent():
            return "torch.Storage"
    return type(node).__name__


class _Machine:
    def __init__(self, data: bytes, start: int) -> None:
        self._data, self.at = data, start
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._persistent: list[Persistent] = []

    def run(self, max_opcodes: int) -> Parsed:
        data, stack, memo = self._data, self._stack, dict[int, Any]()
        for _ in range(max_opcodes):
            if (at := self.at) >= len(data):
                raise TruncatedError("its pickle is truncated")
            code, self.at = data[at], at + 1
            if code == _MEMOIZE:
                memo[len(memo)] = stack[-1]
            elif operand := _OPERANDS.get(code):
                (number,) = operand.unpack_from(data, at + 1)
                self.at += operand.size
                if code in _GETS:
                    stack.append(memo[number])
                elif code in _NUMBERS:
                    stack.append(number)
                elif code in _PUTS:
                    memo[number] = stack[-1]
                elif decode := _DECODERS.get(code):
                    stack.append(decode(self._take(number)))
            elif code == _STOP:
                return Parsed(stack.pop(), self.at, self._persistent)
            else:
                _STEPS[code](self)
        raise TooLongError

    def _take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self._data):
            raise TruncatedError("its pickle is truncated")
        return self._data[start : self.at]

    def line(self) -> str:
        end = self._data.find(b"\n", self.at)
        return _text(self._take((len(self._data) if end < 0 else end) + 1 - self.at)[:-1])

    def push(self, value: Any) -> None:
        self._stack.append(value)

    def pop(self, count: int) -> list[Any]:
        if count > len(self._stack):
            raise IndexError(count)
        found = self._stack[-count:]
        del self._stack[-count:]
        return found

    def mark(self) -> None:
        self._marks.append(len(self._stack))

    def marked(self) -> list[Any]:
        start = self._marks.pop()
        found = self._stack[start:]
        del self._stack[start:]
        return found

    def extend(self, items: list[Any]) -> None:
        match self._stack[-1]:
            case list(target) | Object(items=target):
                target.extend(items)
            case other:
                raise ValueError(f"its pickle adds items to a {kind_of(other)}")

    def name(self, module: Any, name: Any) -> None:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("its pickle has a name that is no text")
        full = f"{module[:_MAX_NAME]}.{name[:_MAX_NAME]}"
        for old, new in _OLD_NAMES.items():
            if full.startswith(f"{old}."):
                full = new + full.removeprefix(old)
        self.push(Global(full if full.isprintable() else ascii(full)))

    def call(self, function: Any, args: Any = ()) -> None:
        if not isinstance(args, tuple):
            raise ValueError(f"its pickle passes a {kind_of(args)} for a call's arguments")
        is_named = isinstance(function, Global | Persistent)
        self.push(Object(kind_of(function) if is_named else "result of a call", args))

    def instantiate(self) -> None:
        found = self.marked()
        self.call(found[0], tuple(found[1:]))

    def build(self) -> None:
        state = self._stack.pop()
        if not isinstance(target := self._stack[-1], Object):
            raise ValueError(f"its pickle gives a state to a {kind_of(target)}")
        target.state = state

    def refer(self) -> None:
        self._persistent.append(Persistent(self._stack.pop()))
        self.push(self._persistent[-1])


def _decimal(line: str) -> int:
    return {"00": False, "01": True}.get(line, int(line.removesuffix("L")))


_STEPS = _by_code(
    {
        pickle.NONE: lambda m: m.push(None),
        pickle.NEWTRUE: lambda m: m.push(True),
        pickle.NEWFALSE: lambda m: m.push(False),
        pickle.INT: lambda m: m.push(_decimal(m.line())),
        pickle.LONG: lambda m: m.push(_decimal(m.line())),
        pickle.MARK: _Machine.mark,
        pickle.POP: lambda m: m.pop(1),
        pickle.POP_MARK: _Machine.marked,
        pickle.EMPTY_TUPLE: lambda m: m.push(()),
        pickle.TUPLE1: lambda m: m.push(tuple(m.pop(1))),
        pickle.TUPLE2: lambda m: m.push(tuple(m.pop(2))),
        pickle.TUPLE3: lambda m: m.push(tuple(m.pop(3))),
        pickle.TUPLE: lambda m: m.push(tuple(m.marked())),
        pickle.EMPTY_LIST: lambda m: m.push([]),
        pickle.APPEND: lambda m: m.extend(m.pop(1)),
        pickle.APPENDS: lambda m: m.extend(m.marked()),
        pickle.EMPTY_DICT: lambda m: m.push(Object(DICT)),
        pickle.SETITEM: lambda m: m.extend(m.pop(2)),
        pickle.SETITEMS: lambda m: m.extend(m.marked()),
        pickle.EMPTY_SET: lambda m: m.push(Object("builtins.set")),
        pickle.ADDITEMS: lambda m: m.extend(m.marked()),
        pickle.FROZENSET: lambda m: m.push(Object("builtins.frozenset", items=m.marked())),
        pickle.GLOBAL: lambda m: m.name(m.line(), m.line()),
        pickle.STACK_GLOBAL: lambda m: m.name(*m.pop(2)),
        pickle.REDUCE: lambda m: m.call(*m.pop(2)),
        pickle.NEWOBJ: lambda m: m.call(*m.pop(2)),
        pickle.NEWOBJ_EX: lambda m: m.call(*m.pop(3)[:2]),
        pickle.OBJ: _Machine.instantiate,
        pickle.BUILD: _Machine.build,
        pickle.BINPERSID: _Machine.refer,
    }
)
