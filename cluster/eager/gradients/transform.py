"""`value_and_grad`: from a function to one that also gives its gradients."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from cluster.core.dtypes import name_of
from cluster.core.errors import InvalidArgumentError
from cluster.core.nests import Path, leaves_with_paths, map_with_paths
from cluster.eager.functions.arguments import integers, is_float
from cluster.eager.functions.elementwise import ones_like, zeros_like
from cluster.eager.gradients.tape import Tape, TapeNode, TapeRecorder
from cluster.eager.recorder import move
from cluster.eager.tensor import Tensor


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives `(fn(*args), gradients)`.

    The gradients are a nest like the argument at `argnums`, or a tuple of such nests. With
    `has_aux`, `fn` returns `(loss, anything)`, and that pair is the value.
    """
    if not callable(fn):
        raise InvalidArgumentError(f"value_and_grad takes a function, not {type(fn).__name__}")
    numbers = integers("argnums", argnums)

    @wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        chosen = {place: args[place] for place in _places(numbers, len(args))}
        parameters = {path: _parameter(path, leaf) for path, leaf in leaves_with_paths(chosen)}
        contexts = {parameter.context for parameter in parameters.values()}
        if len(contexts) != 1:
            raise InvalidArgumentError(
                f"value_and_grad needs parameters of one context, but the arguments at {argnums} "
                f"hold {len(parameters)} tensors of {len(contexts)} contexts"
            )
        tape = Tape()
        nodes = {path: tape.follow(parameter) for path, parameter in parameters.items()}
        followed = map_with_paths(lambda path, _: parameters[path], chosen)
        try:
            with TapeRecorder.recording(contexts.pop(), tape):
                value = fn(*(followed.get(at, arg) for at, arg in enumerate(args)), **kwargs)
            loss = _loss(value, has_aux)
            if (last := tape.node_of(loss)) is not None:
                last.receive(partial(ones_like, loss))
            tape.sweep()
        finally:
            tape.clear()  # a traceback would keep every saved tensor
        found = map_with_paths(lambda path, leaf: _gradient(nodes[path], leaf), chosen)
        gradients = tuple(found.values())
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return differentiated


def _places(numbers: tuple[int, ...], count: int) -> list[int]:
    places = [number % count for number in numbers if -count <= number < count]
    if len(set(places)) != len(numbers):
        raise InvalidArgumentError(
            f"argnums {numbers} must name different positional arguments, and the call has {count}"
        )
    return places


def _parameter(path: Path, leaf: Any) -> Tensor:
    """A tensor of its own for each leaf, so that other uses of the same tensor stay constants."""
    if type(leaf) is Tensor and is_float(leaf.dtype):
        return move(leaf, leaf.alias)
    if type(leaf) is Tensor:
        problem = f"is {name_of(leaf.dtype)}: make it a float, or pass it in another argument"
    elif type(getattr(leaf, "value", None)) is Tensor:
        problem = "is a variable: pass its .value"
    else:
        problem = (
            f"is of type {type(leaf).__name__}: make it a tensor with context.tensor or "
            "worker.distribute, or pass it in another argument"
        )
    name = f"argument {path[0]}" + "".join(f"[{key!r}]" for key in path[1:])
    raise InvalidArgumentError(f"cannot differentiate by {name}, which {problem}")


def _loss(value: Any, has_aux: bool) -> Tensor:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    if has_aux and not is_pair:
        raise InvalidArgumentError("with has_aux=True the function must return (loss, anything)")
    loss = value[0] if has_aux else value
    if type(loss) is not Tensor:
        cure = "pass has_aux=True" if is_pair and not has_aux else "compute it with cluster.ops"
        raise InvalidArgumentError(f"the loss must be a tensor, not {type(loss).__name__}: {cure}")
    if loss.shape != () or not is_float(loss.dtype):
        raise InvalidArgumentError(
            f"the loss must be a float scalar, not {name_of(loss.dtype)}{list(loss.shape)}: "
            "reduce floats with ops.mean or ops.sum"
        )
    return loss


def _gradient(node: TapeNode, parameter: Tensor) -> Tensor | None:
    if node.cotangent is None:
        node.receive(partial(zeros_like, parameter))
    return node.cotangent
