import numpy as np
import pytest

from cluster import Context
from cluster.eager.kernels.linalg import parse_einsum


def product_type(draw):
    return draw.choice([*draw.FLOATS, np.int32, np.int64, np.complex64])


def factors(draw, batches, dtypes, flags):
    rows, inner, columns = draw.shape(3, 3)
    attrs = {flag: draw.flag() for flag in flags}
    sides = zip(batches, [(rows, inner), (inner, columns)], dtypes, flags, strict=True)
    inputs = [
        draw.array((*batch, *(shape[::-1] if attrs[flag] else shape)), dtype)
        for batch, shape, dtype, flag in sides
    ]
    return inputs, attrs


def broadcastable(draw):
    shape = draw.shape(0, 2)
    return [[draw.choice([size, size, 1]) for size in shape[draw.randint(0, 1) :]] for _ in "xy"]


def test_matmul(check_op):
    def call(draw):
        return factors(draw, [(), ()], [product_type(draw)] * 2, ["transpose_a", "transpose_b"])

    check_op("MatMul", call, traced=[0, 1])


@pytest.mark.parametrize("op", ["BatchMatMul", "BatchMatMulV2"])
def test_batch_matmul(check_op, op):
    def call(draw):
        return factors(draw, broadcastable(draw), [product_type(draw)] * 2, ["adj_x", "adj_y"])

    check_op(op, call, traced=[0, 1])


@pytest.mark.parametrize("op", ["MatMul", "BatchMatMulV2"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
def test_an_outer_product_gives_no_negative_zero(op, dtype):
    """Longer sums go through BLAS, whose kernel for the processor decides a zero's sign."""
    a, b = np.full((3, 1), -1, dtype), np.zeros((1, 3), dtype)
    [product] = Context().execute(op, [a, b], {})
    assert product.numpy().tobytes() == np.zeros((3, 3), dtype).tobytes()


def test_batch_matmul_v3(check_op):
    def call(draw):
        *dtypes, out = draw.choice([[product_type(draw)] * 3, [np.int8, np.uint8, np.int32]])
        inputs, attrs = factors(draw, broadcastable(draw), dtypes, ["adj_x", "adj_y"])
        return inputs, attrs | {"Tout": out}

    check_op("BatchMatMulV3", call, traced=[0, 1])


def test_matrix_band_part(check_op):
    def call(draw):
        dtype = draw.index_type()
        bands = [np.array(draw.randint(-2, 2), dtype) for _ in range(2)]
        return [draw.array(draw.shape(2)), *bands], {}

    check_op("MatrixBandPart", call)


@pytest.mark.parametrize("count", [1, 2])
def test_einsum(check_op, count):
    def term(draw, labels, ellipsis):
        parts = draw.choices(labels, k=draw.randint(0, 3)) if labels else []
        parts.insert(draw.randint(0, len(parts)), "..." * ellipsis)
        return parts

    def call(draw):
        sizes = {label: [draw.size()] for label in "abcd"} | {"": []}
        dtype, batches = draw.choice([np.float32, np.int32, np.complex64]), broadcastable(draw)
        terms = [term(draw, "abcd", draw.flag()) for _ in range(count)]
        inputs = [
            draw.array([size for part in parts for size in sizes.get(part, batch)], dtype)
            for parts, batch in zip(terms, batches, strict=False)
        ]
        used = [part for parts in terms for part in parts if len(part) == 1]
        output = "".join(term(draw, used, draw.random() < 0.8))
        return [inputs], {"equation": ",".join(map("".join, terms)) + "->" + output}

    check_op("Einsum", call)


def test_an_ellipsis_becomes_unused_labels_aligned_at_the_right():
    assert parse_einsum("...ab,b...->a...", (4, 2)) == (("cdab", "bd"), "acd")
