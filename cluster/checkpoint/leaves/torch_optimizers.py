"""The state of a PyTorch optimizer, which is absent from its `state_dict()` until its first step.

That dict numbers the parameters and says no more of them. So a stored tensor is placed as the
tensors of its shape elsewhere in `like` are, and is refused if they leave a doubt.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from cluster.checkpoint.leaves.torch_placements import is_dtensor
from cluster.core import nests
from cluster.core.containers import mapping_like
from cluster.core.dtypes import Shape
from cluster.core.errors import InvalidArgumentError

CURE = (
    "give `like` the optimizer's state, as get_optimizer_state_dict(model, optimizer) of "
    "torch.distributed.checkpoint.state_dict does, and save it in that form too"
)
_STATE = re.compile("(?:^|[/.])state[/.]")


class AbsentState:
    """A leaf that stands for any stored entry of an optimizer's state."""

    def __init__(self, like: Any) -> None:
        self._by_shape: dict[Shape, dict[object, Any]] = {}  # a tensor of each placement
        self._is_distributed = False
        for _, leaf in nests.leaves_with_paths(like):
            if isinstance(leaf, torch.Tensor) and not torch.nn.parameter.is_lazy(leaf):
                placement = (leaf.device_mesh, leaf.placements) if is_dtensor(leaf) else None
                self._by_shape.setdefault(tuple(leaf.shape), {}).setdefault(placement, leaf)
                self._is_distributed |= placement is not None

    def model(self, shape: Shape) -> Any:
        """The tensor to place one of this shape like. None for a whole one, on the CPU."""
        models = list(self._by_shape.get(shape, {}).values())
        if not shape or not (models or self._is_distributed):
            return None
        if len(models) != 1:
            found = "tensors of that shape that are placed differently" if models else "none such"
            raise InvalidArgumentError(
                f"the optimizer has no state yet to show how a tensor of shape {shape} is "
                f"sharded, and `like` has {found}: {CURE}"
            )
        return models[0]


def with_stored_state(like: Any, stored: Sequence[str], rename: Callable[[str], str]) -> Any:
    """`like`, where each optimizer has a leaf for every entry that was saved of it."""
    ends = [(name, name[at.end() :]) for name in stored for at in _STATE.finditer(name)]
    absent: list[AbsentState] = []

    def completed(optimizer: Any, path: nests.Path) -> Any:
        keys = {str(key): key for group in optimizer["param_groups"] for key in group["params"]}
        state = {key: dict(entries) for key, entries in optimizer["state"].items()}
        for name, end in ends:
            # A `rename` may have made dots of the slashes.
            text, _, entry = end.partition("/") if "/" in end else end.rpartition(".")
            if text not in keys or entry.partition("/")[0] in map(str, state.get(keys[text], ())):
                continue
            if rename(nests.name_of((*path, "state", text, entry))) == name:
                if "/" in entry:
                    raise InvalidArgumentError(
                        f"the optimizer has no state yet to show the form of {name!r}: {CURE}"
                    )
                absent[:] = absent or [AbsentState(like)]
                state.setdefault(keys[text], {})[entry] = absent[0]
        return mapping_like(optimizer, {**optimizer, "state": state})

    def visit(node: Any, path: nests.Path) -> Any:
        if _is_optimizer(node):
            return completed(node, path)
        if (opened := nests.open_node(node, None, path)) is None:
            return node
        items = [visit(item, (*path, key)) for key, item in opened[0]]
        is_same = all(new is old for new, (_, old) in zip(items, opened[0], strict=True))
        return node if is_same else opened[1](items)

    return visit(like, ()) if ends else like


def _is_optimizer(node: Any) -> bool:
    if not (isinstance(node, Mapping) and isinstance(state := node.get("state"), Mapping)):
        return False
    return (
        isinstance(groups := node.get("param_groups"), list)
        and all(isinstance(each, Mapping) and "params" in each for each in groups)
        and all(isinstance(each, Mapping) for each in state.values())
    )
