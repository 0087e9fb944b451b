"""An op with its attributes settled: checked once, then run on any number of arrays."""

import contextvars
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

from cluster.core.dtypes import STRING, DType, Opaque, name_of
from cluster.core.errors import (
    Error,
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from cluster.eager.attrs import REQUIRED
from cluster.eager.resources import ResourceManager
from cluster.eager.signature import Signature
from cluster.eager.table import Kernel, Namespace, OpRow, Ufunc, keywords_of, row_of
from cluster.eager.values import own_array, python_types

Item = TypeVar("Item")
Runner: TypeAlias = Callable[[Sequence[Any]], list[Any]]
MAX_LIST_LENGTH = 1 << 20
_KERNEL_ERRORS = (ValueError, IndexError, MemoryError, Error)

# NumPy keeps its error mode in a context variable. Running a kernel in a copy of this context
# silences floating-point warnings far more cheaply than entering np.errstate.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


class Call:
    """An op with all of its attributes, checked against its signature.

    `attrs` must include those that an eager call infers from its inputs, such as T and N.
    """

    __slots__ = (
        "_kernel",
        "_places",
        "_wants_resources",
        "attrs",
        "has_one_output",
        "has_opaque",
        "holds_arrays",
        "input_dtypes",
        "name",
        "output_dtypes",
        "row",
        "signature",
    )

    def __init__(self, name: str, attrs: Mapping[str, Any], row: OpRow | None = None) -> None:
        self.name, self.row = name, row or row_of(name)
        self.signature = signature = self.row.signature
        try:
            self.attrs: Mapping[str, Any] = MappingProxyType(_complete(signature, attrs))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name}: {error}") from None
        inputs, outputs = signature.inputs, signature.outputs
        self.input_dtypes = tuple(each for arg in inputs for each in arg.dtypes(self.attrs))
        self.output_dtypes = tuple(each for arg in outputs for each in arg.dtypes(self.attrs))
        self._places = _places(signature, self.attrs)
        self.has_one_output = len(outputs) == 1 and not outputs[0].length_attr
        self.has_opaque = Opaque in map(type, (*self.input_dtypes, *self.output_dtypes))
        self.holds_arrays = np.ndarray in map(type, self.attrs.values())  # so no cache keeps it
        self._kernel: Kernel | None = None
        self._wants_resources = False

    def group(self, flat: Sequence[Item]) -> list[Item | list[Item]]:
        """One item for each input of the signature; a list for a list argument."""
        return list(flat) if self._places is None else _grouped(flat, self._places)

    def require_kernel(self) -> Kernel:
        """The kernel, with the attributes that it declares filled in."""
        if self._kernel is None:
            kernel = self.row.kernel
            if kernel is None:
                raise UnimplementedError(f"podslice has no kernel for {self.name}")
            keywords = keywords_of(kernel)
            attrs = {name: self.attrs[name] for name in keywords if name != "resource_manager"}
            self._wants_resources = "resource_manager" in keywords
            self._kernel = partial(kernel, **attrs) if attrs else kernel
        return self._kernel

    def run(
        self, xp: Namespace, inputs: Sequence[Any], resources: ResourceManager | None = None
    ) -> list[Any]:
        """The flat outputs for flat inputs of `input_dtypes`. NumPy's come back read-only."""
        kernel = self._kernel or self.require_kernel()
        if self._wants_resources:
            assert resources is not None, f"{self.name} is stateful"
            kernel = partial(kernel, resource_manager=resources)
        arguments = inputs if self._places is None else _grouped(inputs, self._places)
        result = self.guarded(inputs, kernel, xp, *arguments)
        if self.has_one_output:
            return [self._checked(xp, result, self.output_dtypes[0])]
        outputs = zip(self._flatten(result), self.output_dtypes, strict=True)
        return [self._checked(xp, value, dtype) for value, dtype in outputs]

    def on_numpy(
        self, resources: ResourceManager, large: tuple[int, Runner] | None = None
    ) -> Runner:
        """`run` on NumPy, trimmed for the usual op. `large` takes over from an input size on."""
        kernel = self.require_kernel()
        if self._wants_resources:
            kernel = partial(kernel, resource_manager=resources)
        if not self.has_one_output:
            return partial(self._run_for_list, kernel)
        dtype, quiet, ndarray = self.output_dtypes[0], _QUIET.copy, np.ndarray
        limit, run_large = large or (0, None)
        places = self._places
        arity = len(self.input_dtypes) if places is None else 0
        first: Any = np
        if isinstance(kernel, Ufunc):  # with no Python in between
            first = getattr(np, kernel.name)
            kernel = cast(Kernel, operator.call)

        def run(inputs: Sequence[Any]) -> list[Any]:
            if run_large is not None and (inputs[0].size >= limit or inputs[-1].size >= limit):
                return run_large(inputs)
            try:
                if arity == 2:  # a call with a star costs half as much as a small sum
                    result = quiet().run(kernel, first, inputs[0], inputs[1])
                elif arity == 1:
                    result = quiet().run(kernel, np, inputs[0])
                elif places is None:
                    result = quiet().run(kernel, np, *inputs)
                else:
                    result = quiet().run(kernel, np, *_grouped(inputs, places))
            except _KERNEL_ERRORS as error:
                self._fail(error, inputs)
            if type(result) is ndarray and result.dtype is dtype:
                result.setflags(False)  # type: ignore[call-arg]  # a keyword is slower
                return [result]
            return [self._checked(np, result, dtype)]

        return run

    def _run_for_list(self, kernel: Kernel, inputs: Sequence[Any]) -> list[Any]:
        """`run` on NumPy, for an op with any number of outputs."""
        arguments = inputs if self._places is None else _grouped(inputs, self._places)
        try:
            result = _QUIET.copy().run(kernel, np, *arguments)
        except _KERNEL_ERRORS as error:
            self._fail(error, inputs)
        outputs = self._flatten(result)
        for place, dtype in enumerate(self.output_dtypes):
            if type(value := outputs[place]) is np.ndarray and value.dtype is dtype:
                value.setflags(False)  # type: ignore[call-arg]
            else:
                outputs[place] = self._checked(np, value, dtype)
        return outputs

    def guarded(self, inputs: Sequence[Any], function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` as a kernel: without floating-point warnings, and with our errors."""
        try:
            return _QUIET.copy().run(function, *arguments)
        except _KERNEL_ERRORS as error:
            self._fail(error, inputs)

    def _fail(self, error: Exception, inputs: Sequence[Any]) -> NoReturn:
        if isinstance(error, ValueError | IndexError | InvalidArgumentError):
            raise InvalidArgumentError(f"{self.describe(inputs)}: {error}") from error
        if isinstance(error, MemoryError):
            message = f"{self.describe(inputs)} ran out of memory: {error}"
            raise ResourceExhaustedError(message) from error
        raise type(error)(f"{self.name}: {error}") from error

    def _flatten(self, result: Any) -> list[Any]:
        args = self.signature.outputs
        if len(args) == 1 and type(result) is list and len(result) == len(self.output_dtypes):
            return result.copy()
        values = [result] if len(args) == 1 else result or ()
        flat: list[Any] = []
        for arg, value in zip(args, values, strict=False):
            flat.extend(value if arg.length_attr else [value])
        if len(values) != len(args) or len(flat) != len(self.output_dtypes):
            raise InternalError(
                f"the kernel of {self.name} did not give the {len(self.output_dtypes)} outputs "
                "of its signature"
            )
        return flat

    def _checked(self, xp: Namespace, value: Any, dtype: DType) -> Any:
        if type(dtype) is Opaque:
            return value
        if xp is np:
            if type(value) is not np.ndarray:
                value = np.asarray(value, STRING if isinstance(value, bytes) else None)
            value.setflags(False)
        if value.dtype is not dtype and value.dtype != dtype:
            raise InternalError(
                f"the kernel of {self.name} gave {value.dtype} where its signature says "
                f"{name_of(dtype)}"
            )
        return value

    def describe(self, inputs: Sequence[Any]) -> str:
        shapes = ", ".join(str(getattr(value, "shape", ())) for value in inputs[:8])
        more = ", ..." if len(inputs) > 8 else ""
        return f"{self.name} on shapes {shapes}{more}" if inputs else self.name


def _places(signature: Signature, attrs: Mapping[str, Any]) -> list[int | slice] | None:
    """Where each input of the signature lies among the flat ones. None if none is a list."""
    if not any(arg.length_attr for arg in signature.inputs):
        return None
    places: list[int | slice] = []
    start = 0
    for arg in signature.inputs:
        stop = start + len(arg.dtypes(attrs))
        places.append(slice(start, stop) if arg.length_attr else start)
        start = stop
    return places


def _grouped(flat: Sequence[Any], places: list[int | slice]) -> list[Any]:
    items = flat if type(flat) is list else list(flat)  # so that each slice is a list
    return [items[place] for place in places]


def _complete(signature: Signature, given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in signature.attrs and not str(name).startswith("_"):
            known = ", ".join(signature.attrs) or "none"
            raise InvalidArgumentError(f"there is no attribute {name!r}; the op has {known}")
    attrs = {}
    for name, attr in signature.attrs.items():
        value = given.get(name, attr.default)
        if value is REQUIRED:
            raise InvalidArgumentError(f"attribute {name!r} is missing: give it a {attr.kind}")
        if attr.kind == "tensor" and "dtype" in given and python_types(value) is not None:
            value = own_array(value, signature.attrs["dtype"].normalize(given["dtype"]))
        attrs[name] = attr.normalize(value)
    for arg in (*signature.inputs, *signature.outputs):
        if arg.number_attr and not 0 <= attrs[arg.number_attr] <= MAX_LIST_LENGTH:
            raise InvalidArgumentError(
                f"{arg.name!r} cannot be a list of {attrs[arg.number_attr]} tensors: "
                f"the limit is {MAX_LIST_LENGTH}"
            )
    return attrs
