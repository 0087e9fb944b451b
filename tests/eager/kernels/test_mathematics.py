"""Complex numbers, transforms, special functions and linear algebra, against TensorFlow."""

import inspect
import itertools
import re

import jax
import numpy as np
import pytest
import tensorflow as tf

from cluster import Context, errors
from cluster.eager.call import Call
from cluster.eager.signature import signature_of

TOLERANCES = {
    "bfloat16": 2e-2,
    "float16": 4e-3,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-10,
    "complex128": 1e-10,
}
PRECISIONS = [("float32", "complex64"), ("float64", "complex128")]
FIELDS = ["float32", "float64", "complex64", "complex128"]
INTS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLAGS = (False, True)
SQUARES = [(1, 1), (5, 5), (2, 3, 4, 4), (0, 0), (2, 0, 0), (0, 3, 3), (2, 3), (3,)]
RECTANGLES = [(1, 1), (4, 4), (2, 5, 3), (2, 3, 5), (0, 3, 2), (3,)]
CONTEXT = Context()


def sample(dtype, *shape):
    parts = np.random.default_rng(shape).normal(size=(2, *shape))
    return np.asarray(parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype)


def dominant(dtype, *shape):
    """Well conditioned, and positive definite by either triangle."""
    x = sample(dtype, *shape)
    return x + (9 * np.eye(*shape[-2:])).astype(dtype) if len(shape) > 1 else x


def edges(dtype):
    if "complex" in dtype:
        return np.array([0.5 + 2j, -1.5 - 0.25j, 3 + 1j, 0.75j, 0], dtype)
    magnitudes = np.array([0, 0.001, 0.25, 0.5, 1, 1.5, 2, 3, 7.25, 30, np.inf])
    return np.array([*magnitudes, *-magnitudes, np.nan]).astype(dtype)


def grid(*axes):
    return [each.ravel() for each in np.meshgrid(*axes)]


def dtypes_of(op):
    return [str(each) for each in signature_of(op).attrs["T"].allowed if str(each) in TOLERANCES]


def ours(op, *inputs, **attrs):
    try:
        return [each.numpy() for each in CONTEXT.execute(op, list(inputs), attrs)]
    except errors.Error as error:
        return type(error).__name__


def tensorflows(op, *inputs, **attrs):
    function = getattr(tf.raw_ops, op)
    named = dict(
        zip(inspect.signature(function).parameters, map(tf.constant, inputs), strict=False)
    )
    try:
        return [np.asarray(each.numpy()) for each in tf.nest.flatten(function(**named, **attrs))]
    except tf.errors.OpError as error:
        return type(error).__name__


def difference(actual, expected, inputs):
    if isinstance(actual, str) or isinstance(expected, str):
        same = isinstance(actual, str) and isinstance(expected, str) and actual == expected
        return None if same else f"{str(actual)[:80]}, not {str(expected)[:80]}"
    for a, b in zip(actual, expected, strict=True):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"{a.dtype} {a.shape}, not {b.dtype} {b.shape}"
        same = np.asarray(a == b)
        if tolerance := TOLERANCES.get(a.dtype.name):
            same = np.isclose(a.astype(complex), b.astype(complex), tolerance, tolerance, True)
        if not same.all():
            at = [x[~same][:40] for x in inputs if x.shape == same.shape and x.ndim == 1]
            return f"at {at}: {a[~same][:40]}, not {b[~same][:40]}"
    return None


@pytest.fixture
def check():
    """`invariant` maps the outputs to what the mathematics fixes, such as vectors up to sign."""
    found, compared = [], []

    def compare(op, *inputs, invariant=lambda *outputs: outputs, **attrs):
        inputs = [np.asarray(each) for each in inputs]
        expected = tensorflows(op, *inputs, **attrs)
        if expected == "NotFoundError":  # its CPU has no kernel for these 16-bit floats
            expected = tensorflows(op, *(x.astype(np.float32) for x in inputs), **attrs)
            if not isinstance(expected, str):
                expected = [each.astype(inputs[0].dtype) for each in expected]
        results = ours(op, *inputs, **attrs), expected
        compared.append(op)
        if text := difference(*(x if type(x) is str else invariant(*x) for x in results), inputs):
            found.append(f"{op} {attrs} on {[(x.dtype.name, x.shape) for x in inputs]}: {text}")

    with np.errstate(all="ignore"):
        yield compare
    assert compared
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("real", "complex_"), PRECISIONS)
def test_complex_numbers(check, real, complex_):
    x = edges(real)
    for imag in (x[:, None], x[3], x[:2], x[:0, None]):
        check("Complex", x, imag, Tout=complex_, invariant=lambda z: (z.real, z.imag))
    check("Complex", x[3], x[4], Tout=complex_)
    [z] = ours("Complex", x, x[:, None], Tout=complex_)
    for op in ("Angle", "ComplexAbs", "Imag", "Real"):
        for value in (z[:10, :10], z[11:21, 11:21], z[2, 3], z[:0]):
            check(op, value, Tout=real)
    check("Conj", z, invariant=lambda z: (z.real, z.imag))
    for dtype, perm in itertools.product([real, complex_], [[2, 0, 1], [0, 1, 2], [0, 0, 1], [0]]):
        check("ConjugateTranspose", sample(dtype, 2, 3, 4), perm)
    for op in ("InvGrad", "SigmoidGrad", "TanhGrad"):
        check(op, sample(complex_, 5), edges(complex_))


@pytest.mark.parametrize(("suffix", "rank"), [("", 1), ("2D", 2), ("3D", 3)])
def test_fourier_transforms(check, suffix, rank):
    for (real, complex_), shape in itertools.product(
        PRECISIONS, [(2, 4, 5, 6), (3, 7), (0, 4, 5, 6)]
    ):
        x, z = sample(real, *shape), sample(complex_, *shape)
        check(f"FFT{suffix}", z)
        check(f"IFFT{suffix}", z)
        for lengths in ([4, 5, 6], [2, 3, 5], [1, 1, 1], [4, 5, 11], [4, 5, 14], [1, 1, -1]):
            check(f"RFFT{suffix}", x, np.int32(lengths[-rank:]), Tcomplex=complex_)
            check(f"IRFFT{suffix}", z, np.int32(lengths[-rank:]), Treal=real)
        check(f"RFFT{suffix}", x, np.int32([2] * 4), Tcomplex=complex_)
    check(f"FFT{suffix}", sample("complex64", 2, 3, 0))
    check(f"RFFT{suffix}", sample("float32", 2, 3, 0), np.int32([2, 3, 0][-rank:]))


@pytest.mark.parametrize("lengths", [(5,), (3, 4), (2, 3, 3, 5)])
def test_transforms_of_any_rank(lengths):
    """TensorFlow has these on a GPU only, so the reference is its transform along each axis."""

    def along_each(op, z, axes):
        for axis in axes:
            cropped = z.swapaxes(axis, -1)[..., : lengths[axis]]
            z = tensorflows(op, cropped)[0].swapaxes(axis, -1)
        return z

    x, z = sample("float32", 2, 3, 4, 5), sample("complex64", 2, 3, 4, 5)
    axes = np.arange(-len(lengths), 0, dtype=np.int32)
    expected = {
        "FFTND": along_each("FFT", z, axes),
        "IFFTND": along_each("IFFT", z, axes),
        "RFFTND": along_each("FFT", tensorflows("RFFT", x, lengths[-1:])[0], axes[:-1]),
        "IRFFTND": tensorflows("IRFFT", along_each("IFFT", z, axes[:-1]), lengths[-1:])[0],
    }
    for op, result in expected.items():
        value = x if op == "RFFTND" else z
        assert not difference(ours(op, value, np.int32(lengths), axes), [result], [])
        assert ours(op, value, np.int32(lengths), axes - 1) == "InvalidArgumentError"


UNARY = """Acosh Asinh Atanh BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0
    BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Dawsn Digamma Erfinv Expint FresnelCos FresnelSin
    Lgamma Ndtri Spence"""


@pytest.mark.parametrize("op", UNARY.split())
def test_functions_of_one_tensor(check, op):
    for dtype in dtypes_of(op):
        x = edges(dtype)
        if op.startswith(("BesselK", "BesselY", "Expint")):  # see test_where_tensorflow_strays
            x = x[~(x <= 0) & ~np.isinf(x)]
        for value in (x, x[2], x[:0]):
            check(op, value)


BINARY = "Igamma IgammaGradA Igammac NextAfter Polygamma RandomGammaGrad Xlog1py Zeta"


@pytest.mark.parametrize("op", BINARY.split())
def test_functions_of_two_tensors(check, op):
    for dtype in dtypes_of(op):
        x = edges(dtype)
        if "gamma" in op.lower() or op == "Zeta":  # see test_where_tensorflow_strays
            x = x[~(abs(x) > 7)]
        for inputs in (grid(x, x), (x[1:4, None], x[1:3]), (x[2], x[3]), (x[:0], x[1]), (x, x[:2])):
            check(op, *inputs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_other_elementwise_functions(check, dtype):
    x = edges(dtype)
    check("NextAfter", *grid(x[1:11], x), invariant=lambda y: [y.view(f"i{y.itemsize}")[y == y]])
    check("Betainc", *grid(x[[2, 4, 8, 15]], x[[2, 4, 8, 15]], x[[0, 2, 4, 5, 13, -1]]))
    for inputs in ((x[2], x[1:4], x[3]), (x[2], x[3], x[3]), (x[1:2], x[1:4], x[3])):
        check("Betainc", *inputs)
    for op in ("IgammaGradA", "RandomGammaGrad"):
        check(op, *grid(np.array([90, 100], dtype), np.array([80, 100, 101, 120], dtype)))
    for tolerance in (1e-5, 0.25):
        check("ApproximateEqual", *grid(x, x), tolerance=tolerance)
    check("ApproximateEqual", x, x[0])


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        pytest.param("BesselK0", [-1], np.nan, id="outside-the-domain"),
        pytest.param("BesselY1", [0], -np.inf, id="pole"),
        pytest.param("Expint", [np.inf], np.inf, id="limit"),
        pytest.param("Betainc", [np.nan, 1, 1], np.nan, id="nan-parameter"),
        pytest.param("IgammaGradA", [np.inf, 1], np.nan, id="infinite-parameter"),
    ],
)
def test_where_tensorflow_strays(op, inputs, expected):
    np.testing.assert_equal(ours(op, *np.float32(inputs))[0], expected)


def test_float32_keeps_the_accuracy_that_tensorflow_has_in_float64():
    for op, inputs in [
        ("Zeta", [3, -7.25]),
        ("Polygamma", [2, -7.25]),
        ("RandomGammaGrad", [30, 0.5]),
    ]:
        actual, expected = ours(op, *np.float32(inputs)), tensorflows(op, *np.float64(inputs))
        np.testing.assert_allclose(actual, expected, 1e-6)


@pytest.mark.parametrize("dtype", INTS)
def test_bits(check, dtype):
    limits = np.iinfo(dtype)
    x = np.append(
        np.int64([0, 1, 7, 8, 31, 64, -1, -9]).astype(dtype),
        np.array([limits.min, limits.max], dtype),
    )
    check("PopulationCount", x)
    check("PopulationCount", x[6])
    for op in ("LeftShift", "RightShift"):
        check(op, x[:, None], x)
        check(op, x[1], x[2])


def test_products(check):
    for dtype, shape in itertools.product(
        ["float32", "int32"], [(3,), (2, 4, 3), (0, 3), (2,), ()]
    ):
        x = sample("float32", 2, *shape) * 9
        check("Cross", x[0].astype(dtype), x[1].astype(dtype))
    for dtype, flag in itertools.product(["float32", "bfloat16"], FLAGS):
        a, b = (np.rint(sample("float32", *shape) * 4) for shape in [(3, 3), (3, 2)])
        check("SparseMatMul", a.astype(dtype), b, transpose_a=flag)


def up_to_phase(values, *vectors):
    """Each column's projector, which the choice of its sign or phase does not change."""
    kept = [each[..., : values.shape[-1]] if each.ndim > 1 else each for each in vectors]
    outer = [
        np.einsum("...ik,...jk->...ijk", a, b.conj()) for a in kept for b in kept if a.ndim > 1
    ]
    return values, *outer, *(np.array(each.shape) for each in vectors)


def in_one_order(values, vectors):
    if not values.size or vectors.ndim < 2:
        return np.sort_complex(values.round(3)).astype(values.dtype), np.array(vectors.shape)
    order = np.lexsort([values.imag, values.real.round(3)])
    columns = np.take_along_axis(vectors, order[..., None, :], -1)
    return up_to_phase(np.take_along_axis(values, order, -1), columns)


@pytest.mark.parametrize("dtype", FIELDS)
def test_square_matrices(check, dtype):
    wide = np.result_type(dtype, np.complex64).name
    for shape in SQUARES:
        x, definite = sample(dtype, *shape), dominant(dtype, *shape)
        for op in ("Lu", "MatrixDeterminant", "LogMatrixDeterminant"):
            check(op, x)
        check("Lu", x, output_idx_type="int64")
        check("Cholesky", definite)
        check("MatrixSquareRoot", definite)
        for flag in FLAGS:
            check("MatrixInverse", definite, adjoint=flag)
            check("SelfAdjointEigV2", x, compute_v=flag, invariant=up_to_phase)
            check("Eig", x, compute_v=flag, Tout=wide, invariant=in_one_order)
        if dtype != wide:
            check("CholeskyGrad", definite, x)
        else:
            check("MatrixLogarithm", x)
            check("Eig", x, Tout=wide, invariant=up_to_phase)


@pytest.mark.parametrize("dtype", FIELDS)
def test_rectangular_matrices(check, dtype):
    for shape, full in itertools.product([*RECTANGLES, (3, 0), (0, 3)], FLAGS):
        x = sample(dtype, *shape)
        check("Qr", x, full_matrices=full)
        for flag in FLAGS:
            check("Svd", x, compute_uv=flag, full_matrices=full, invariant=up_to_phase)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_one_bad_matrix_in_a_batch(check, dtype):
    good = dominant(dtype, 2, 2)
    for bad in ([[1, 2], [2, 4]], [[0, 0], [0, 0]], [[-1, 0], [0, 4]]):
        x = np.stack([good, np.array(bad, dtype)])
        for op in ("Lu", "MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant"):
            check(op, x)
        if dtype == "float32":  # TensorFlow's complex "NaN" is zero
            check("Cholesky", x, invariant=lambda y: [np.tril(y)])  # it leaves the rest unset
        if x[1].any():  # TensorFlow divides zero by zero
            check("MatrixSquareRoot", x)
        check("MatrixSolve", x, x)
        check("MatrixTriangularSolve", x, x + 1, invariant=lambda y: [np.isfinite(y), y[0]])
        for op, attr in (("Svd", "compute_uv"), ("SelfAdjointEigV2", "compute_v")):
            check(op, x, **{attr: False}, invariant=up_to_phase)
        for fast in FLAGS:
            check("MatrixSolveLs", x, x + 1, 0.0, fast=fast)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_nan_spoils_its_own_matrix_only(dtype):
    x = dominant(dtype, 2, 3, 3)
    x[1, 1, 1] = np.nan
    for op in (
        "Cholesky",
        "LogMatrixDeterminant",
        "Lu",
        "MatrixInverse",
        "MatrixSquareRoot",
        "Svd",
    ):
        result = ours(op, x)[0]
        assert np.isnan(result[1]).any(), op
        assert not difference([result[:1]], tensorflows(op, x[:1])[:1], []), op
    assert np.isnan(ours("MatrixSolveLs", x, x, np.float64(0), fast=False)[0][1]).all()
    assert ours("SelfAdjointEigV2", x) == "InvalidArgumentError"


@pytest.mark.parametrize("dtype", FIELDS)
def test_solvers(check, dtype):
    systems = [
        ((1, 1), (1, 2)),
        ((7, 7), (7, 3)),
        ((2, 3, 3), (2, 3, 1)),
        ((2, 1, 3, 3), (4, 3, 2)),
        ((2, 5, 3), (2, 5, 2)),
        ((3, 5), (3, 2)),
        ((3, 3), (3, 0)),
        ((0, 3, 3), (0, 3, 1)),
        ((0, 0), (0, 2)),
        ((3, 3), (2, 2)),
        ((3, 3), (3,)),
    ]
    for (left, right), flag in itertools.product(systems, FLAGS):
        matrix, rhs = dominant(dtype, *left), sample(dtype, *right)
        check("MatrixSolve", matrix, rhs, adjoint=flag)
        for regularizer in (0.0, 0.5):
            check("MatrixSolveLs", matrix, rhs, regularizer, fast=flag)
        for lower in FLAGS:
            check("MatrixTriangularSolve", matrix, rhs, lower=lower, adjoint=flag)
            for count in (1, 3):
                bands = sample(dtype, *left[:-2], count, left[-1]) + 4
                check("BandedTriangularSolve", bands, rhs, lower=lower, adjoint=flag)
        diagonals = sample(dtype, *left[:-2], 3, left[-1]) + np.array([[0], [5], [0]], dtype)
        check("TridiagonalSolve", diagonals, rhs, partial_pivoting=flag)
        check("TridiagonalMatMul", *np.split(diagonals, 3, -2), rhs)
    check("MatrixSolveLs", dominant(dtype, 2, 2), sample(dtype, 2, 1), -1.0)
    for size in (1, 2, 4):
        singular = np.zeros((3, size), dtype), sample(dtype, size, 2)
        assert np.isnan(ours("TridiagonalSolve", *singular)).all()
    check("TridiagonalSolve", np.array([[1], [0], [2]], dtype).repeat(4, 1), sample(dtype, 4, 2))


def test_halves_are_factored_in_float32():
    x = dominant("float16", 2, 3, 3)
    for op in ("Cholesky", "LogMatrixDeterminant", "Lu", "MatrixInverse", "MatrixSquareRoot", "Qr"):
        expected = tensorflows(op, x.astype(np.float32))
        expected = [y.astype(np.float16) if y.dtype.kind == "f" else y for y in expected]
        assert not difference(ours(op, x), expected, []), op


def test_ops_that_tensorflow_has_retired():
    x, z, one = dominant("float32", 2, 3, 3), sample("complex64", 2, 3, 4), np.int64(1)
    cases = {
        "Cholesky MatrixDeterminant MatrixDiag MatrixDiagPart MatrixInverse": [x],
        "CholeskyGrad MatrixSolve MatrixTriangularSolve": [x, x],
        "FFT FFT2D FFT3D IFFT IFFT2D IFFT3D": [z],
        "MatrixBandPart": [x, one, one],
        "MatrixSetDiag": [x, x[:, 0]],
        "MatrixSolveLs": [x, x, np.float64(1)],
    }
    for ops, inputs in cases.items():
        for op in ops.split():
            assert not difference(ours(f"Batch{op}", *inputs), tensorflows(op, *inputs), []), op
    [packed] = ours("SelfAdjointEig", x)
    expected = up_to_phase(*tensorflows("SelfAdjointEigV2", x))
    assert not difference(up_to_phase(packed[:, 0], packed[:, 1:]), expected, [])
    assert not difference(ours("MatrixExponential", x / 9), [tf.linalg.expm(x / 9).numpy()], [])


def draw_band(draw, version):
    """Matrices, `k`, the band in packed form, and the attributes."""
    x = draw.array(
        (*draw.shape(0, 2), draw.randint(1, 4), draw.randint(1, 4)), draw.choice(draw.NUMBERS)
    )
    rows, columns = x.shape[-2:]
    low, high = sorted(draw.randint(1 - rows, columns - 1) for _ in range(2))
    length = min(rows + min(high, 0), columns - max(low, 0))
    packed = draw.array((*x.shape[:-2], *[high - low + 1] * (low < high), length), x.dtype)
    k = np.int32([low, high] if low < high or draw.flag() else low)
    align = "_".join(draw.choices(["LEFT", "RIGHT"], k=2))
    return x, k, packed, {"align": align} if version == "V3" else {}


@pytest.mark.parametrize("version", ["V2", "V3"])
def test_bands(check_op, version):
    def make(draw):
        x, k, packed, attrs = draw_band(draw, version)
        sizes = [np.array(draw.choice([size, -1]), np.int32) for size in x.shape[-2:]]
        return [packed, np.asarray(k), *sizes, draw.array((), x.dtype)], attrs

    def read(draw):
        x, k, _, attrs = draw_band(draw, version)
        return [x, np.asarray(k), draw.array((), x.dtype)], attrs

    def replace(draw):
        x, k, packed, attrs = draw_band(draw, version)
        return [x, packed, np.asarray(k)], attrs

    check_op(f"MatrixDiag{version}", make, traced=(0, 4))
    check_op(f"MatrixDiagPart{version}", read, traced=(0, 2))
    check_op(f"MatrixSetDiag{version}", replace, traced=(0, 1))


def test_main_diagonals(check_op):
    def replace(draw):
        x = draw.array(draw.shape(2), draw.choice(draw.NUMBERS))
        return [x, draw.array((*x.shape[:-2], min(x.shape[-2:])), x.dtype)], {}

    check_op("Diag", lambda draw: ([draw.array(draw.shape(0, 2), np.float32)], {}))
    check_op("DiagPart", lambda draw: ([draw.array(draw.shape(0, 2) * 2, np.int32)], {}))
    check_op("MatrixDiagPart", lambda draw: ([draw.array(draw.shape(1))], {}))
    check_op("MatrixSetDiag", replace, traced=(0, 1))


def test_kernels_trace_under_jax():
    x, z, few = dominant("float32", 2, 3, 3), sample("complex64", 2, 2, 3, 4), np.int32([1, -7, 40])
    unit, sizes = np.float32([0.25, 0.5, 0.75]), [np.int32([2, 2, 3, 4]), np.int32([0, 1, 2, 3])]
    groups = [  # the ops, their traced inputs, and their static ones
        ("Asinh BesselI1e Digamma Erfinv Lgamma Ndtri", [unit], []),
        ("Complex Cross NextAfter Xlog1py", [unit, unit[::-1]], []),
        ("Angle ComplexAbs Conj FFT2D FFTND IFFTND IRFFTND", [z], sizes),
        ("RFFTND", [z.real], sizes),
        ("LeftShift PopulationCount RightShift", [few], [few[::-1]]),
        ("Cholesky LogMatrixDeterminant MatrixDeterminant MatrixInverse Qr", [x], []),
        ("SelfAdjointEigV2 Svd", [x], []),
        ("CholeskyGrad MatrixSolve MatrixSolveLs MatrixTriangularSolve", [x, x], [np.float64(1)]),
    ]
    cases = []
    for ops, traced, static in groups:
        for op in ops.split():
            inputs = signature_of(op).inputs
            attrs = {inputs[0].type_attr: traced[0].dtype}
            cases.append((Call(op, attrs), traced, static[: len(inputs) - len(traced)]))

    def run(xp, inputs):
        rows = zip(cases, inputs, strict=True)
        return [call.run(xp, [*traced, *static]) for (call, _, static), traced in rows]

    inputs = [traced for _, traced, _ in cases]
    traced = jax.tree.map(np.asarray, jax.jit(lambda inputs: run(jax.numpy, inputs))(inputs))
    for (call, _, _), actual, expected in zip(cases, traced, run(np, inputs), strict=True):
        if re.search("Eig|Svd", call.name):
            actual, expected = up_to_phase(*actual), up_to_phase(*expected)
        assert not difference(actual, expected, []), call.name
