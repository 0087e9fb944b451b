"""What a save accepts, a restore returns."""

import array
import enum
import random
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Mapping
from types import MappingProxyType

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster import checkpoint, errors, start

Pair = namedtuple("Pair", ["first", "second"])
Phase = enum.IntEnum("Phase", ["WARM_UP", "DECAY"])
Split = enum.StrEnum("Split", ["TRAIN", "TEST"])
Access = enum.IntFlag("Access", ["READ", "WRITE"])


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Frozen(dict):
    __getattr__ = dict.__getitem__

    def __setitem__(self, key, value):
        raise TypeError("frozen")


class Named(list):
    def __init__(self, name, items):
        super().__init__(items)
        self.name = name


class Point(tuple):
    def __new__(cls, x, y):
        return super().__new__(cls, (x, y))


class Rate(float):
    pass


class Tagged(int):
    def __init__(self, value):
        self.tag = "lost"


class Computed(Mapping):
    def __getitem__(self, key):
        return 1

    def __iter__(self):
        return iter("a")

    def __len__(self):
        return 1


@pytest.fixture(scope="module", params=[{"hosts": 2}, {"backend": "jax"}], ids=["numpy", "jax"])
def job(request):
    with start(request.param, in_process=True) as job:
        yield job


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return tmp_path_factory.mktemp("round-trips") / "ckpt"


def restored(job, prefix, saved, like, **options):
    """Each host's result, uncopied."""
    results = []

    def program(worker):
        worker.save(prefix, {"x": saved, "step": 1})
        results.append(worker.restore(prefix, {"x": like, "step": 0}, **options)["x"])

    job.run(program)
    assert len(results) == job.config.host_count
    return results


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, Mapping):
        assert got.keys() == want.keys()
        for key in want:
            assert_same(got[key], want[key])
    elif isinstance(want, list | tuple | deque):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    elif isinstance(want, np.ndarray | jax.Array):
        assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())
    else:
        assert repr(got) == repr(want)


def generator_state(seed):
    generator = random.Random(seed)
    if seed:
        generator.gauss()  # it leaves a float where a fresh generator has None
    return generator.getstate()


ROUND_TRIPS = {
    "numpy-generator": [np.random.default_rng(n).bit_generator.state for n in (5, 0)],
    "python-generator": (generator_state(5), generator_state(0)),
    "ints-of-any-size": ([2**63, -(2**63) - 1, 2**64, 3], [0, 0, 0, 2**99]),
    "int-became-float": (0.1, 0),
    "inf-became-int": (2**60 + 1, float("inf")),
    "defaultdict-grew": (defaultdict(int, {"a": 1, "b/c": 2}), defaultdict(int)),
    "defaultdict-of-lists": (defaultdict(list, a=[1.5, 2.5]), defaultdict(list)),
    "counter-with-other-keys": (Counter({3: 1, 4: 2}), Counter({0: 0})),
    "ordered-dict": (OrderedDict(b=1, a=2), OrderedDict(b=0, a=0)),
    "frozen-dict": (Frozen(a=1), Frozen(a=0)),
    "user-dict": (UserDict(a=1), UserDict(a=0)),
    "chain-map": (ChainMap({"a": 1}, {"b": 2}), ChainMap({"a": 0}, {"b": 0})),
    "mapping-proxy": (MappingProxyType({"a": 1}), MappingProxyType({"a": 0})),
    "tuple-subclass": (Point(1, 2), Point(0, 0)),
    "enums": ([Phase.DECAY, Split.TEST, Access(3)], [Phase.WARM_UP, Split.TRAIN, Access(0)]),
    "float-subclass": (Rate(0.5), Rate(0)),
    "text": (["é\0", "\udc80", b"\xff\0", np.str_("é")], ["", "", b"", np.str_("")]),
    "text-array": (np.array(["é", "long"]), np.array(["", ""])),
    "bytes-array": (np.array([b"a", b"long"]), np.array([b"", b""])),
    "object-array-of-text": (np.array(["a"], object), np.array([""], object)),
    "bytearray": (bytearray(b"abc"), bytearray()),
    "deque": (deque([1.5, 2.5], 3), deque(maxlen=3)),
    "longer-list": (list(range(12)), [0]),
    "shorter-list": ([5], [0, 0]),
    "empty-list": ([1, 2.5, np.float32(3), np.ones(2)], []),
    "list-of-records": ([{"at": 1, "by": "a"}, {"at": 2, "by": "b"}], [{"at": 0, "by": ""}]),
    "none": ([0.5, 2**70, None], [None, None, None]),
}


@pytest.mark.parametrize(("saved", "like"), ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_it_comes_back_and_like_is_untouched(job, prefix, saved, like):
    before = repr(like)
    for got in restored(job, prefix, saved, like):
        assert_same(got, saved)
    assert repr(like) == before


def test_containers_keep_their_behaviour(job, prefix):
    def state(n):
        return [defaultdict(int, b=n, a=n), Attributes(rate=n), Named("losses", [n])]

    for counts, options, named in restored(job, prefix, state(3), state(0)):
        options["added"] = counts["new"]
        assert list(counts) == ["b", "a", "new"]
        assert (options.rate, options.added, named.name, named) == (3, 0, "losses", [3])


@pytest.mark.parametrize(
    ("saved", "like", "expected"),
    [
        pytest.param(np.int32(7), 0, 7, id="int32-for-int"),
        pytest.param(np.array(0.25, ml_dtypes.bfloat16), float("inf"), 0.25, id="array-for-float"),
        pytest.param(7, np.int32(0), np.int32(7), id="int-for-int32"),
        pytest.param(float("inf"), np.float32(0), np.float32("inf"), id="float-for-float32"),
    ],
)
def test_a_python_number_names_no_width(job, prefix, saved, like, expected):
    for got in restored(job, prefix, saved, like):
        assert_same(got, expected)


def test_numbers_pass_between_python_and_jax(thread_job, prefix):
    job = thread_job(backend="jax")
    stepped = jax.jit(lambda step: step + 1)(0)
    for saved, like, expected in [
        (stepped, 0, 1),
        (1, jax.eval_shape(lambda: stepped), stepped),
        (1, jnp.int32(0), jnp.int32(1)),
        (jnp.float32(0.5), stepped, 0.5),
        (0.1, jnp.asarray(0.0), 0.1),
    ]:
        assert_same(*restored(job, prefix, saved, like), expected)


@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        pytest.param(2**31, np.int32(0), "int32 cannot stand for", id="overflow"),
        pytest.param(0.1, np.float32(0), "float32 cannot stand for", id="rounding"),
        pytest.param(np.int32(1), np.int64(0), r"int32\[\] in", id="two-widths"),
        pytest.param("7", 0, "saved as a string", id="text-for-number"),
        pytest.param(b"\xff", "", "no text", id="bytes-for-text"),
        pytest.param(9, Phase.DECAY, "no Phase", id="no-such-member"),
        pytest.param("a", None, "as str or as bytes", id="text-for-none"),
        pytest.param({"a": 1}, None, "is None.*'x/a'", id="nest-for-none"),
        pytest.param([1, "a", 2], [0, ""], "'x/2'.*3 items", id="mixed-list"),
        pytest.param([{"a": 1}], [], "'x/0/a'", id="records-for-empty-list"),
        pytest.param([1, None, 2], [], "3 items", id="gap"),
        pytest.param(np.ones(2), [], "empty list", id="array-for-empty-list"),
        pytest.param(Counter([3]), Counter(), "type of its keys", id="number-or-text-key"),
        pytest.param(defaultdict(dict, a={"b": 1}), defaultdict(dict), "'x/a/b'", id="inner-keys"),
        pytest.param(deque([1, 2]), deque(maxlen=1), "maxlen", id="short-deque"),
    ],
)
def test_a_restore_that_would_lose_something_is_refused(job, prefix, saved, like, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        restored(job, prefix, saved, like)


def test_sharded_tensors_need_their_place_in_like(thread_job, prefix):
    def program(worker):
        layer = worker.distribute(np.ones(4), ("x",))
        worker.save(prefix, {"layers": [layer, layer]})
        with pytest.raises(errors.InvalidArgumentError, match=r"no place for.*'layers/1'"):
            worker.restore(prefix, {"layers": [layer]})
        whole = worker.restore(prefix, {"layers": []})["layers"]  # with no sharding to go by
        assert [each.tolist() for each in whole] == [[1, 1, 1, 1]] * 2

    thread_job(hosts=2).run(program)


@pytest.mark.parametrize(
    "value",
    [
        np.ma.array([1, 2], mask=[0, 1]),
        np.array(["a", b"b"], object),
        Tagged(1),
        Computed(),
        range(3),
        array.array("i", [1]),
        deque([(1, 2)]),
        deque([2**60 + 1, 0.5]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_could_not_come_back_is_not_saved(job, tmp_path, value):
    with pytest.raises(errors.InvalidArgumentError, match="'x'"):
        job.run(lambda worker: worker.save(tmp_path / "ckpt", {"x": value}))
    assert not list(tmp_path.iterdir())


def test_a_mask_is_not_dropped_on_the_way_to_the_mesh(job):
    with pytest.raises(errors.InvalidArgumentError, match="mask"):
        job.put("w", np.ma.array([1, 2], mask=[0, 1]))


def test_scalars_are_stored_as_plain_tensors(job, prefix):
    values = [1, 2**63, 0.5, True, 1j, "é", Phase.DECAY, -(2**64)]
    restored(job, prefix, values, values)
    with checkpoint.open(prefix) as reader:
        stored = [reader.read(f"x/{index}") for index in range(len(values))]
        assert len(reader.keys()) == len(values) + 1
    assert [each.dtype for each in stored] == ["i8", "u8", "f8", "?", "c16", "O", "i8", "O"]
    assert stored[-1].item() == b"int:-0x10000000000000000"


def pairs_of(values):
    return st.tuples(values, values)


def apart(make):
    """From a list of (saved, like), one container of each."""
    return lambda pairs: tuple(make([pair[side] for pair in pairs]) for side in (0, 1))


def keyed(kind):
    return lambda items: kind(zip([0, "b", (1, 2)], items, strict=False))


NUMBERS = st.integers() | st.integers(-(2**200), 2**200) | st.floats() | st.booleans()
LEAVES = st.one_of(
    pairs_of(NUMBERS),
    st.tuples(NUMBERS | st.none(), st.none()),
    st.tuples(st.lists(NUMBERS, min_size=1, max_size=3), st.lists(NUMBERS, max_size=3)),
    *map(pairs_of, [st.text(), st.binary(), st.sampled_from(Phase)]),
    pairs_of(st.integers(0, 255).map(lambda n: np.full((2, 1), n, np.uint8))),
)
CONTAINERS = [list, tuple, keyed(dict), keyed(OrderedDict), keyed(Frozen), keyed(UserDict)]
NESTS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *[st.lists(inner, max_size=3).map(apart(make)) for make in CONTAINERS],
        pairs_of(inner).map(apart(Pair._make)),
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(nest=NESTS)
def test_any_nest_comes_back(job, prefix, nest):
    saved, like = nest
    for got in restored(job, prefix, saved, like):
        assert_same(got, saved)
