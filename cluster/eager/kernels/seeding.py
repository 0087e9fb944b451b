"""Where a random op's Philox stream comes from: seeds, a key and counter, or a state variable."""

import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._indexing import read_int
from cluster.eager.kernels.philox import COUNTERS_PER_SAMPLE, PhiloxStream
from cluster.eager.kernels.variables import Variable
from cluster.eager.resources import Handle, ResourceManager
from cluster.eager.table import Namespace, kernel

_CONTAINER = "_random"
_PHILOX, _THREEFRY, _AUTO_SELECT = 1, 2, 3  # TensorFlow's numbers for its algorithms


@dataclass(slots=True)
class _Cursor:
    """How many of a seeded stream's counters are spent."""

    spent: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def reserve(self, count: int) -> int:
        with self.lock:
            self.spent += count
            return self.spent - count


def unseeded() -> PhiloxStream:
    return PhiloxStream(secrets.randbits(64), secrets.randbits(64))


def reserve(
    resources: ResourceManager, name: str, seeds: tuple[int, int], count: int
) -> PhiloxStream:
    """The next `count` counters of the op `name` with these seed attributes."""
    if not any(seeds):
        return unseeded()
    cursor = resources.lookup_or_create(_CONTAINER, f"{name} {seeds}", _Cursor)
    return PhiloxStream(*seeds, cursor.reserve(count))


def from_seed(seed: Sequence[int] | Array) -> PhiloxStream:
    if np.shape(seed) != (2,):
        raise InvalidArgumentError(f"the seed must have shape (2,), not {np.shape(seed)}")
    return PhiloxStream.scrambled(int(seed[0]), int(seed[1]))


def _require_philox(alg: Array) -> None:
    number = read_int(alg, "alg")
    if number == _THREEFRY:
        raise UnimplementedError("ThreeFry is not supported, nor by TensorFlow's CPU: use Philox")
    if number not in (_PHILOX, _AUTO_SELECT):
        raise InvalidArgumentError(f"there is no algorithm {number}: Philox is {_PHILOX}")


def from_key(key: Array, counter: Array, alg: Array) -> PhiloxStream:
    _require_philox(alg)
    if key.shape != (1,) or counter.ndim != 1 or len(counter) < 2:
        raise InvalidArgumentError(
            f"the key and counter must have shapes (1,) and (2,), not {key.shape} and "
            f"{counter.shape}"
        )
    return PhiloxStream(int(key[0]), int(counter[1]), int(counter[0]))


def _state_of(stream: PhiloxStream) -> Array:
    return np.array([stream.low, stream.high, stream.key], np.uint64)


def advance(resources: ResourceManager, handle: Handle, alg: Array, count: int) -> PhiloxStream:
    """The next `count` counters of a variable that holds a counter's two halves, then a key."""
    _require_philox(alg)
    variable = resources.lookup(handle.container, handle.name)
    if not isinstance(variable, Variable) or variable.dtype != np.int64:
        raise InvalidArgumentError(f"the state {handle.name!r} must be an int64 variable")
    with variable.lock:
        if variable.value.ndim != 1 or len(variable.value) < 3:
            raise InvalidArgumentError(
                f"the state {handle.name!r} must be a vector of 3 or more elements, but has shape "
                f"{variable.value.shape}"
            )
        state = variable.value.copy()
        low, high, key = state[:3].view(np.uint64).tolist()
        stream = PhiloxStream(key, high, low)
        state[:3] = _state_of(stream.skip(count % (1 << 64))).view(np.int64)
        state.setflags(write=False)
        variable.value = state
    return stream


@kernel("RngReadAndSkip", host_only=True)
def read_and_skip(
    xp: Namespace, state: Handle, alg: Array, delta: Array, *, resource_manager: ResourceManager
) -> Array:
    count = read_int(delta, "delta") * COUNTERS_PER_SAMPLE
    return _state_of(advance(resource_manager, state, alg, count)).view(np.int64)


@kernel("RngSkip", host_only=True)
def skip(
    xp: Namespace, state: Handle, alg: Array, delta: Array, *, resource_manager: ResourceManager
) -> None:
    read_and_skip(xp, state, alg, delta, resource_manager=resource_manager)


@kernel("StatelessRandomGetAlg", host_only=True)
def get_alg(xp: Namespace) -> Array:
    return np.array(_PHILOX, np.int32)


@kernel("StatelessRandomGetKeyCounter", host_only=True)
def get_key_counter(xp: Namespace, seed: Array) -> tuple[Array, Array]:
    state = _state_of(from_seed(seed))
    return state[2:], state[:2]


@kernel("StatelessRandomGetKeyCounterAlg", host_only=True)
def get_key_counter_alg(xp: Namespace, seed: Array) -> tuple[Array, Array, Array]:
    return *get_key_counter(xp, seed), get_alg(xp)
