"""Compiles one op, for inputs of given shapes and layouts, into a program for the whole mesh."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from cluster.backends.jax_guards import GUARDS, keeping_nans
from cluster.backends.jax_shards import JaxShards, Placement
from cluster.core.dtypes import Array, Shape
from cluster.core.errors import InvalidArgumentError
from cluster.eager.call import Call
from cluster.layout import Layout, Sharding

_COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|reduce-scatter|collective-")


@dataclass(frozen=True, slots=True)
class XlaProgram:
    run: Callable[..., list[jax.Array]]  # of the inputs that are not static
    layouts: tuple[Layout, ...]
    complaint: str | None  # if there is one, a last output has its guard's verdict
    communicates: bool
    signature: str
    fingerprint: int  # the same on every host that compiles the same op


def compile_op(
    placement: Placement,
    call: Call,
    operands: Sequence[JaxShards | Array],
    static: Sequence[bool],
    wanted: tuple[Shape, Sharding] | None,
) -> XlaProgram | None:
    """None if the kernel turns out to need its inputs' values. Call it with 64 bits enabled.

    An output of the shape that is `wanted` gets that sharding. XLA chooses for the others.
    """
    pairs = list(zip(operands, static, strict=True))
    complaint = None

    def op(*traced: Any) -> list[Any]:
        nonlocal complaint
        rest = iter(traced)
        inputs = [each if fixed else next(rest) for each, fixed in pairs]
        outputs = keeping_nans(call, inputs)
        if call.name in GUARDS and (guard := GUARDS[call.name](inputs, call.attrs)):
            complaint = f"{call.describe(inputs)}: {guard.message}"
            outputs.append(guard.verdict())
        return outputs

    op.__name__ = call.name
    specs = [
        jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=placement.named(_sharding(each)))  # type: ignore[no-untyped-call]
        for each, fixed in pairs
        if not fixed
    ]

    def build(shardings: Sequence[Sharding | None]) -> Any:
        named = [None if each is None else placement.named(each) for each in shardings]
        return jax.jit(op, out_shardings=named, keep_unused=True).lower(*specs).compile()

    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        try:
            shapes = [each.shape for each in jax.eval_shape(op, *specs)]
        except jax.errors.JAXTypeError:
            return None
        except TypeError as error:  # as JAX calls shapes that do not fit
            raise InvalidArgumentError(f"{call.describe(operands)}: {error}") from None
        count = len(call.output_dtypes)
        is_split = any(any(_sharding(each)) for each in operands)
        asked: list[Sharding | None] = []
        for index, shape in enumerate(shapes):
            if index < count and wanted is not None and wanted[0] == shape:
                asked.append(wanted[1])
            else:
                asked.append(None if is_split and index < count else (None,) * len(shape))
        compiled = build(asked)
        made = list(zip(compiled.output_shardings, shapes, strict=True))
        final = [
            placement.nearest(*each) if sharding is None else sharding
            for sharding, each in zip(asked, made, strict=True)
        ]
        if not all(
            chosen.is_equivalent_to(placement.named(sharding), len(shape))
            for (chosen, shape), sharding in zip(made, final, strict=True)
        ):
            compiled = build(final)

    signature = f"{call.name}({', '.join(_describe(*pair) for pair in pairs)})"
    return XlaProgram(
        compiled,
        tuple(Layout(placement.mesh, sharding) for sharding in final[:count]),
        complaint,
        is_split and _COLLECTIVE.search(compiled.as_text()) is not None,
        signature,
        zlib.crc32(f"{signature} {dict(call.attrs)} {final}".encode()),
    )


def _sharding(operand: JaxShards | Array) -> Sharding:
    return operand.layout.sharding if isinstance(operand, JaxShards) else ()


def _describe(operand: JaxShards | Array, is_static: bool) -> str:
    if isinstance(operand, JaxShards):
        return repr(operand)
    if is_static:
        return np.array2string(operand, threshold=16, separator=", ")
    return f"{operand.dtype}{list(operand.shape)}"
