"""XlaCallModule, which jax2tf writes: a serialized StableHLO module, called through JAX."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError, UnimplementedError
from cluster.eager.kernels._through_jax import through_jax
from cluster.eager.table import kernel

_VERSIONS = range(4, 11)  # of the calling convention; before 4, modules were not portable


@kernel("XlaCallModule", host_only=True)
@through_jax
def call_module(
    jax: Any,
    args: list[Any],
    *,
    module: str,
    version: int,
    Tout: tuple[Any, ...],
    platforms: tuple[str, ...],
    dim_args_spec: tuple[str, ...],
    function_list: tuple[Any, ...],
) -> list[Any]:
    if version not in _VERSIONS or dim_args_spec:
        raise UnimplementedError(
            f"its calling convention has version {version}, and podslice knows {_VERSIONS[0]} to "
            f"{_VERSIONS[-1]}, without 'dim_args_spec': export it with another version of jax2tf"
        )
    if function_list:
        raise UnimplementedError("it calls TensorFlow functions: export it without jax2tf.call_tf")
    platform = getattr(jax.config.jax_default_device, "platform", None)
    if platform != "cpu":
        platform = jax.export.default_export_platform()
    # StableHLO means the same everywhere. Only a custom call can be missing, and XLA says so.
    index = platforms.index(platform.upper()) if platform.upper() in platforms else 0
    types = tuple((each.shape, each.dtype) for each in args)
    function = _function(jax, module, platform, index if len(platforms) > 1 else None, types, Tout)
    return list(function(*args))


@lru_cache(maxsize=64)
def _function(
    jax: Any,
    module: str,
    platform: str,
    platform_index: int | None,
    types: tuple[tuple[Shape, Any], ...],
    dtypes: tuple[Any, ...],
) -> Any:
    serialized, shapes = _specialized(module, platform_index, types, dtypes)

    # JAX cannot import a bare module. So it exports a function of the same types, as a carrier.
    def carrier(*args: Any) -> list[Any]:
        return list(map(jax.numpy.zeros, shapes, dtypes))

    export = jax.export.export(
        jax.jit(carrier, keep_unused=True),
        platforms=[platform],
        disabled_checks=[jax.export.DisabledSafetyCheck.platform()],
    )
    exported = export(*(jax.ShapeDtypeStruct(*each) for each in types))
    call = replace(exported, fun_name="XlaCallModule", mlir_module_serialized=serialized).call
    batchable = jax.custom_batching.sequential_vmap(call)
    # The carrier's gradient is not the module's. The tracer refuses to differentiate the op.
    return jax.jit(lambda *args: batchable(*jax.lax.stop_gradient(args)))


def _specialized(
    serialized: str,
    platform_index: int | None,
    types: tuple[tuple[Shape, Any], ...],
    dtypes: tuple[Any, ...],
) -> tuple[bytes, list[Shape]]:
    """The module for arguments of these shapes, with no dynamic size, and its results' shapes."""
    import jax
    from jax.extend import mlir as modules
    from jax.interpreters import mlir
    from jaxlib.mlir.dialects import stablehlo

    ir: Any = mlir.ir
    with mlir.make_ir_context(), ir.Location.unknown():
        try:
            module = modules.deserialize_portable_artifact(
                serialized.encode(errors="surrogateescape")
            )
        except (ValueError, RuntimeError) as error:
            raise InvalidArgumentError(
                f"its module is corrupt, or too new for JAX {jax.__version__}: {error}"
            ) from None
        attributes = module.operation.attributes
        for name in ("mhlo.num_partitions", "mhlo.num_replicas"):
            if name in attributes and (count := attributes[name].value) > 1:
                raise UnimplementedError(f"it was exported for {count} devices: export it for one")
        _wrap_main(module, platform_index, types)
        try:
            refined = modules.refine_polymorphic_shapes(
                mlir.module_to_bytecode(module),
                enable_shape_assertions=True,
                validate_static_shapes=True,
                enable_shardy=True,
            )
        except (ValueError, RuntimeError) as error:
            raise InvalidArgumentError(f"the shapes do not fit its module: {error}") from None
        module = ir.Module.parse(refined)
        results = ir.SymbolTable(module.operation)["main"].type.results
        if [each.element_type for each in results] != list(map(mlir.dtype_to_ir_type, dtypes)):
            raise InvalidArgumentError(f"'Tout' does not match its module's results, {results}")
        portable = modules.serialize_portable_artifact(
            module, stablehlo.get_current_version(), True
        )
        return portable, [tuple(each.shape) for each in results]


def _wrap_main(
    module: Any, platform_index: int | None, types: tuple[tuple[Shape, Any], ...]
) -> None:
    """Give the module a `main` of static shapes, which passes the platform's index by itself."""
    from jax.interpreters import mlir
    from jaxlib.mlir.dialects import func as dialect
    from jaxlib.mlir.dialects import stablehlo

    ir: Any = mlir.ir
    func: Any = dialect  # its stubs lack the builders
    symbols = ir.SymbolTable(module.operation)
    if "main" not in symbols:
        raise InvalidArgumentError("its module has no function 'main'")
    inner = symbols["main"]
    wanted = list(inner.type.inputs)
    if not all(isinstance(each, ir.RankedTensorType) for each in wanted):
        raise UnimplementedError("its module has ordered effects: export it without callbacks")
    given = [ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(t)) for shape, t in types]
    arrays = wanted[platform_index is not None :]
    if len(arrays) != len(given) or not all(map(_fits, given, arrays)):
        listed = ", ".join(map(str, arrays))
        raise InvalidArgumentError(f"its module takes {listed or 'no arguments'}")
    symbols.set_symbol_name(inner, "_polymorphic_main")
    symbols.set_visibility(inner, "private")
    with ir.InsertionPoint.at_block_begin(module.body):
        main = func.FuncOp("main", (given, inner.type.results), visibility="public")
    with ir.InsertionPoint(main.add_entry_block()):
        values = list(main.arguments)
        if platform_index is not None:
            values.insert(0, mlir.ir_constant(np.int32(platform_index)))
        func.ReturnOp(func.CallOp(inner, list(map(stablehlo.convert, wanted, values))).results)


def _fits(given: Any, wanted: Any) -> bool:
    if (given.element_type, given.rank) != (wanted.element_type, wanted.rank):
        return False
    sizes = enumerate(zip(given.shape, wanted.shape, strict=True))
    return all(a == b or wanted.is_dynamic_dim(axis) for axis, (a, b) in sizes)
