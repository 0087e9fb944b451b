"""Seeded random programs on lists, TensorArrays, stacks and tables, run here and in TensorFlow."""

import inspect
import os
import random
from contextlib import suppress

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.core import errors
from cluster.core.dtypes import VARIANT, Opaque
from cluster.eager.context import Context
from cluster.eager.kernels._slots import Slots

PROGRAMS = int(os.environ.get("KERNEL_TRIALS", "60"))
F32, FLOW = np.float32, np.float32(0)
# podslice has no classes for these.
SPELLED = {"OutOfRangeError": "InvalidArgumentError", "AbortedError": "InvalidArgumentError"}


class Both(tuple):
    """A handle or a variant: ours and TensorFlow's."""


class RefusedError(Exception):
    """Both refused the op, with the same kind of error."""


def side(value, which):
    if isinstance(value, list):
        return [side(each, which) for each in value]
    if isinstance(value, Both):
        return value[which]
    return tf.constant(value, tf.as_dtype(value.dtype)) if which else value


@pytest.fixture
def both():
    context = Context()

    def run(op, *inputs, **attrs):
        function = getattr(tf.raw_ops, op)
        named = dict(zip(inspect.signature(function).parameters, side([*inputs], 1), strict=False))
        their_attrs = {k: tf.variant if v is VARIANT else v for k, v in attrs.items()}
        try:
            theirs = tf.nest.flatten(function(**named, **their_attrs))
        except tf.errors.OpError as error:
            name = type(error).__name__
            with pytest.raises(getattr(errors, SPELLED.get(name, name))):
                context.execute(op, side([*inputs], 0), attrs)
            raise RefusedError from None
        results = []
        for a, b in zip(context.execute(op, side([*inputs], 0), attrs), theirs, strict=False):
            if isinstance(a.dtype, Opaque):
                results.append(Both((a, b)))
                continue
            results.append(a.numpy())
            if op != "TensorArrayV3" and op != "LookupTableExportV2":  # a flow; any order
                expected = np.asarray(b.numpy(), b.dtype.as_numpy_dtype)
                np.testing.assert_array_equal(a.numpy(), expected, f"{op} {inputs}", strict=True)
        return results[0] if len(results) == 1 else results

    return run


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def texts(values):
    return np.array(values, object)


class Dice(random.Random):
    def floats(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).integers(1, 9, shape).astype(F32)

    def item(self):
        return self.floats(*self.choice([(2, 3)] * 8 + [(1, 3), (2,)]))

    def shape(self):
        return self.choice([None, [None, 3], [2, 3], [2, 3], [None, None]])

    def hint(self):
        shape = self.shape()
        return ints([size or -1 for size in shape] if shape else -1)

    def index(self):
        return ints(self.randint(0, 3))

    def indices(self, count=2):
        return ints(self.sample(range(4), count))


def list_step(both, dice, held):
    """The list after one more op."""
    typed = {"element_dtype": F32}
    writes = [
        lambda: both("TensorListPushBack", held, dice.item()),
        lambda: both("TensorListPopBack", held, dice.hint(), **typed)[0],
        lambda: both(
            "TensorListSetItem",
            *(held, dice.index(), dice.item()),
            resize_if_index_out_of_bounds=dice.random() < 0.5,
        ),
        lambda: both("TensorListResize", held, dice.index()),
        # TensorFlow fills a gap that this op leaves with tensors of the wrong shape.
        lambda: both("TensorListScatterIntoExistingList", held, dice.floats(2, 2, 3), ints([1, 0])),
        lambda: both("AddN", [held, both("ZerosLike", held), both("Identity", held)]),
    ]
    reads = [
        lambda: both("TensorListGetItem", held, dice.index(), dice.hint(), **typed),
        lambda: both("TensorListStack", held, dice.hint(), **typed),
        lambda: both("TensorListGather", held, dice.indices(), dice.hint(), **typed),
        lambda: both("TensorListConcatV2", held, dice.hint(), ints([2, 1, 2], np.int64), **typed),
        lambda: both("TensorListConcat", held, element_shape=[None, 3], **typed),
        lambda: both("TensorListElementShape", held, shape_type=np.int32),
        lambda: [both(op, held) for op in ("TensorListLength", "Shape", "Size", "Rank")],
    ]
    if dice.random() < 0.4:
        return dice.choice(writes)()
    dice.choice(reads)()
    return held


def test_lists_match_tensorflow(both):
    done = 0
    for dice in map(Dice, range(PROGRAMS)):
        rows, hint = dice.floats(3, 2, 3), dice.hint()
        start = dice.choice(
            [
                ("EmptyTensorList", hint, ints(dice.choice([-1, 2]))),
                ("TensorListReserve", hint, dice.index()),
                ("TensorListFromTensor", rows, hint),
                ("TensorListScatter", rows, dice.indices(3), hint),
                ("TensorListScatterV2", rows, dice.indices(3), hint, ints(dice.choice([-1, 5]))),
                ("TensorListSplit", dice.floats(4, 3), hint, ints([2, 2], np.int64)),
            ]
        )
        held = both(*start, **({} if start[1].dtype == F32 else {"element_dtype": F32}))
        for _ in range(15):
            with suppress(RefusedError):
                held, done = list_step(both, dice, held), done + 1
    assert done > PROGRAMS * 5


def test_lists_of_optionals_add_and_zero(both):
    typed, scalar = {"element_dtype": VARIANT}, ints([])
    full, none = both("OptionalFromValue", [F32([1, 2]), ints(3)]), both("OptionalNone")
    held = both("EmptyTensorList", scalar, ints(-1), **typed)
    held = both("TensorListPushBack", both("TensorListPushBack", held, none), full)
    contents = {"output_types": [F32, np.int32], "output_shapes": [[2], []]}
    for changed, first in ((both("AddN", [held, held]), 2), (both("ZerosLike", held), 0)):
        rest, last = both("TensorListPopBack", changed, scalar, **typed)
        assert both("OptionalGetValue", last, **contents)[0][0] == first
        assert not both("OptionalHasValue", both("TensorListPopBack", rest, scalar, **typed)[1])
    with pytest.raises(RefusedError):
        both("OptionalGetValue", none, **contents)
    with pytest.raises(RefusedError):
        both("AddN", [none, full])


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(0, 1100), st.lists(st.tuples(st.booleans(), st.integers(0, 1100)), max_size=8))
def test_slots_behave_like_copied_lists(length, steps):
    versions = [(Slots.of(range(length)), list(range(length))), (Slots(length), [None] * length)]
    for resize, at in steps:
        for slots, plain in versions[-2:]:
            padded = plain + [None] * (at + 1 - len(plain))
            if resize:
                versions.append((slots.resized(at), padded[:at]))
            else:
                versions.append((slots.put(at, -at), [*padded[:at], -at, *padded[at + 1 :]]))
    for slots, plain in versions:
        assert list(slots.values()) == plain == [slots.get(at) for at in range(slots.length)]
    (a, left), (b, right) = versions[-2:]
    sums = [x if y is None else y + (x or 0) for x, y in zip(left, right, strict=True)]
    assert list(a.merged(b, int.__add__).values()) == sums


def test_a_changed_list_shares_all_but_one_path():
    before = Slots.of(range(32**3))
    after = before.put(5, "new")
    assert sum(a is not b for a, b in zip(before.root, after.root, strict=True)) == 1


def array_step(both, dice, array):
    steps = [
        *[lambda: both("TensorArrayWriteV3", array, dice.index(), dice.item(), FLOW)] * 3,
        lambda: both("TensorArrayReadV3", array, dice.index(), FLOW, dtype=F32),
        lambda: both("TensorArraySizeV3", array, FLOW),
        lambda: both("TensorArrayScatterV3", array, dice.indices(), dice.floats(2, 2, 3), FLOW),
        lambda: both(
            "TensorArrayGatherV3", array, dice.indices(dice.randint(0, 2)), FLOW, dtype=F32
        ),
        lambda: both("TensorArraySplitV3", array, dice.floats(8, 3), ints([2] * 4, np.int64), FLOW),
    ]
    dice.choice(steps)()


def test_tensor_arrays_and_their_gradients_match_tensorflow(both):
    done = 0
    for dice in map(Dice, range(PROGRAMS * 3)):
        flags = ("dynamic_size", "clear_after_read", "identical_element_shapes")
        attrs = {flag: dice.random() < 0.5 for flag in flags}
        size = ints(dice.choice([2, 4, 4]))
        array = both("TensorArrayV3", size, dtype=F32, element_shape=dice.shape(), **attrs)[0]
        try:
            for _ in range(dice.randint(1, 3)):
                array_step(both, dice, array)
                done += 1
            if dice.random() < 0.3:
                both("TensorArrayConcatV3", array, FLOW, dtype=F32)
            for _ in range(4):
                array_step(both, dice, both("TensorArrayGradV3", array, FLOW, source="g")[0])
                done += 1
        except RefusedError:
            pass
        both("TensorArrayCloseV3", array)
    assert done > PROGRAMS * 3


def test_a_stack_has_a_top_and_a_bottom(both):
    stack = both("StackV2", ints(2), elem_type=F32)
    both("StackPushV2", stack, F32([1]))
    both("StackPushV2", stack, F32(2))
    with pytest.raises(RefusedError):
        both("StackPushV2", stack, F32(3))
    assert [both("StackPopV2", stack, elem_type=F32).sum() for _ in range(2)] == [2, 1]
    with pytest.raises(RefusedError):
        both("StackPopV2", stack, elem_type=F32)


@pytest.mark.parametrize("op", ["HashTableV2", "MutableHashTableV2", "MutableHashTableOfTensorsV2"])
def test_tables_match_tensorflow(both, op):
    tail, done = [2] if "Tensors" in op else [], 0
    attrs = {"key_dtype": object, "value_dtype": F32} | ({"value_shape": tail} if tail else {})
    for seed in range(PROGRAMS // 3):
        dice, table = Dice(seed), both(op, shared_name=f"{op}{seed}", **attrs)
        for _ in range(10):
            keys = texts(dice.choices([b"", b"a", b"b\0", b"c", b"\xff"], k=dice.randint(1, 3)))
            values = dice.floats(len(keys), *tail)
            step = dice.choice(
                [
                    ("LookupTableFindV2", table, keys, dice.floats(*tail)),
                    ("LookupTableFindV2", table, keys, values),
                    ("LookupTableImportV2", table, keys, values),
                    ("LookupTableInsertV2", table, keys, values),
                    ("LookupTableRemoveV2", table, keys),
                    ("LookupTableSizeV2", table),
                ]
            )
            try:
                both(*step)
                done += 1
            except RefusedError:
                if step[0] == "LookupTableImportV2":
                    break  # TensorFlow keeps half of what it refused
        else:
            if both("LookupTableSizeV2", table):
                keys, values = both("LookupTableExportV2", table, Tkeys=object, Tvalues=F32)
                assert (both("LookupTableFindV2", table, keys, np.zeros(tail, F32)) == values).all()
    assert done > PROGRAMS / 2


@pytest.mark.parametrize(
    "content",
    [
        b"a\t1\nb\t2\nc\t3\n",
        b"a\t1\r\nb\r\t 2 \r\nc\t+3",
        b"\xef\xbb\xbfa\t1\nb\t2\nc\t3\n\r",
        b"a\t1\nb\t2\n\nc\t3\n",
        b"a\t1\nb\t1_0\n",
        b"a\t1\na\t2\nb\t3\nc\t4",
        b"a\t0.1\nb\n",
        b"",
    ],
)
def test_vocabulary_files_match_tensorflow(both, tmp_path, content):
    path = tmp_path / "wörter [1].txt"
    path.write_bytes(content)
    words, numbers = texts([b"a", b"b", b"c", b"a\t1", b"c\t+3"]), ints(range(9), np.int64)
    layouts = [
        (-2, -1, words, np.int64(-1)),
        (0, 1, words, np.int64(-1)),
        (0, 1, words, np.int32(-1)),
        (0, 1, words, F32(-1)),
        (0, -1, words, np.int32(-1)),
        (-1, -2, numbers, texts(b"?")),
        (1, 0, numbers, texts(b"?")),
    ]
    for number, (key, value, keys, default) in enumerate(layouts):
        for size, offset in ((-1, 0), (2, 5), (4, 0)):
            name = f"{tmp_path}{number}{size}"
            table = both(
                "HashTableV2", shared_name=name, key_dtype=keys.dtype, value_dtype=default.dtype
            )
            options = {"key_index": key, "value_index": value, "vocab_size": size, "offset": offset}
            try:
                both("InitializeTableFromTextFileV2", table, texts(bytes(path)), **options)
            except RefusedError:
                continue
            both("LookupTableFindV2", table, keys, default)


@pytest.mark.parametrize("kind", ["Add", "Sub", "Mul", "Div", "Min", "Max", "Update"])
@pytest.mark.parametrize("dtype", [F32, np.int32])
def test_scatters_match_tensorflow(both, kind, dtype):
    dice = Dice(kind)
    variable = both("VarHandleOp", dtype=dtype, shape=[4, 2], shared_name=f"{kind}{dtype}")
    both("AssignVariableOp", variable, (dice.floats(4, 2) * -7).astype(dtype))
    both("DisableCopyOnRead", variable)
    for updates in (dice.floats(3, 2), dice.floats()):
        both(f"ResourceScatter{kind}", variable, ints([3, 0, 3]), updates.astype(dtype))
        both("ReadVariableOp", variable, dtype=dtype)
    with pytest.raises(RefusedError):
        both(f"ResourceScatter{kind}", variable, ints([4]), dtype(1))


def test_sliced_saves_merge_into_what_tensorflow_restores(both, tmp_path):
    context, weights = Context(), np.arange(24, dtype=F32).reshape(4, 6)
    prefix, parts = texts(bytes(tmp_path / "ckpt")), []
    for shard, (name, extra) in enumerate([(b"step", np.int64(7)), (b"word", texts(b"a\0"))]):
        base = texts(bytes(tmp_path / "ckpt_temp" / "part"))
        parts.append(both("ShardedFilename", base, ints(shard), ints(2)))
        specs = texts([b"4 6 %d,2:-" % (2 * shard), b""])
        tensors = [weights[2 * shard : 2 * shard + 2], extra]
        context.execute("SaveV2", [parts[-1], texts([b"w", name]), specs, tensors])
    context.execute("MergeV2Checkpoints", [np.stack(parts), prefix])
    assert not (tmp_path / "ckpt_temp").exists()

    def restore(name, spec, dtype):
        return both("RestoreV2", prefix, texts([name]), texts([spec]), dtypes=[dtype])

    assert (restore(b"w", b"", F32) == weights).all()
    assert (restore(b"w", b"4 6 1,2:2,3", F32) == weights[1:3, 2:5]).all()
    assert (restore(b"step", b"", np.int64), restore(b"word", b"", object)) == (7, texts(b"a\0"))
    for bad in [
        (b"x", b"", F32),
        (b"w", b"", np.int32),
        (b"w", b"5 6 -:-", F32),
        (b"w", b"4", F32),
    ]:
        with pytest.raises(RefusedError):
            restore(*bad)


def test_old_restore_ops_read_v1_files(both, tmp_path):
    path, weights = bytes(tmp_path / "old-00000-of-00001"), np.arange(6, dtype=F32)
    tf.raw_ops.Save(filename=path, tensor_names=["w"], data=[weights])
    pattern = both("ShardedFilespec", texts(bytes(tmp_path / "old")), ints(1))
    assert (both("Restore", pattern, texts(b"w"), dt=F32) == weights).all()
    assert both("RestoreSlice", pattern, texts(b"w"), texts(b"6 4,1"), dt=F32) == [4]
