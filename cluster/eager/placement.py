"""A context's devices, and the rules that choose one for an op."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.core.device_name import DeviceName
from cluster.core.dtypes import RESOURCE, name_of
from cluster.core.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError
from cluster.eager.custom_device import CustomDevice
from cluster.eager.tensor import Tensor

POLICIES = ("silent", "warn", "explicit", "silent_for_int32")
MAX_CPUS = 4096


class Devices:
    """A context's CPUs and custom devices, by their full names in canonical form."""

    def __init__(self, job: str, task: int, cpus: int, policy: str) -> None:
        if policy not in POLICIES:
            raise InvalidArgumentError(
                f"{policy!r} is not a placement policy: use one of {', '.join(POLICIES)}"
            )
        if type(cpus) is not int or not 1 <= cpus <= MAX_CPUS:
            raise InvalidArgumentError(f"cpus must be an int from 1 to {MAX_CPUS}, not {cpus!r}")
        names = [DeviceName(job, 0, task, "CPU", index) for index in range(cpus)]
        if not names[0].is_full:
            raise InvalidArgumentError("a context's job and task cannot be None")
        self.physical = {str(name): name for name in names}
        self.custom: dict[str, CustomDevice] = {}
        self.cleared: set[str] = set()  # the names of custom devices that were forgotten
        self._policy = policy
        self._resolved: dict[str | DeviceName, str] = {}

    def register(self, name: str | DeviceName, device: CustomDevice) -> str:
        parsed = _parse(name)
        if not parsed.is_full:
            host = next(iter(self.physical)).removesuffix("CPU:0")
            raise InvalidArgumentError(
                f"{str(name)!r} is not a full device name: "
                f"give job, replica, task, type and id, as in '{host}CUSTOM:0'"
            )
        full = str(parsed)
        if full in self.physical or full in self.custom:
            raise AlreadyExistsError(f"there is already a device {full}: choose another type or id")
        self.custom[full] = device
        return full

    def clear_custom(self) -> None:
        self.cleared.update(self.custom)
        self.custom = {}
        self._resolved = {}

    def resolve(self, name: str | DeviceName) -> str:
        """The first device that fits a partial name: CPUs, then custom devices as registered."""
        try:
            return self._resolved[name]
        except (KeyError, TypeError):
            wanted = _parse(name)
        found = next((full for full, cpu in self.physical.items() if wanted.matches(cpu)), None)
        found = found or self.find_custom(wanted)
        if found is None:
            known = [*list(self.physical)[:4], *self.custom]
            raise InvalidArgumentError(
                f"no device matches {str(name)!r}: this context has {len(self.physical)} CPUs and "
                f"{len(self.custom)} custom devices, such as {', '.join(known)}"
            )
        self._resolved[name] = found
        return found

    def find_custom(self, name: str | DeviceName) -> str | None:
        wanted = _parse(name)
        return next((full for full in self.custom if wanted.matches(_parse(full))), None)

    def custom_for(
        self, op: str, inputs: Sequence[Tensor], requested: str | None
    ) -> CustomDevice | None:
        """The custom device that takes an op. None leaves it to a CPU."""
        holder = resource = None
        for tensor in inputs:
            if resource is None and tensor.dtype is RESOURCE:
                resource = tensor
            owner = tensor._owner
            if owner is None or owner is holder:
                continue
            if self.custom.get(tensor.device) is not owner:
                raise FailedPreconditionError(
                    f"{op} got a tensor of {tensor.device}, a custom device that was cleared: "
                    "copy the tensor to a CPU first"
                )
            if holder is not None:
                raise InvalidArgumentError(
                    f"{op} has inputs on two custom devices, {holder.name} and {owner.name}: "
                    "copy them to one device first"
                )
            holder = owner
        if resource is not None and resource._owner is not None:
            return resource._owner
        if requested is not None:
            return self.custom.get(requested)
        return holder if resource is None else None

    def cpu_for(self, op: str, inputs: Sequence[Any], flat: Sequence[Tensor], wish: str) -> str:
        """The CPU that takes an op, if the policy allows. `inputs` are as the caller wrote them."""
        target = next((each.device for each in flat if each.dtype is RESOURCE), wish)
        if self._policy != "silent":
            # Arrays and Python values had no device, and leaving a custom one is always allowed.
            for group in inputs:
                for each in group if isinstance(group, list | tuple) else (group,):
                    if type(each) is Tensor and each._owner is None and each.device != target:
                        _check_implicit_copy(self._policy, op, each, target)
        return target


def _check_implicit_copy(policy: str, op: str, tensor: Tensor, target: str) -> None:
    """Apply the policy to an input that lies on another CPU than its op."""
    if policy == "silent_for_int32" and tensor.dtype == np.int32:
        return
    problem = f"{op} runs on {target}, but its {name_of(tensor.dtype)} input is on {tensor.device}"
    if policy != "warn":
        raise InvalidArgumentError(
            f"{problem}, and the placement policy is {policy!r}: "
            "move it with Context.copy, or run the op there"
        )
    warnings.warn(f"{problem}, so it is copied", stacklevel=6)


def _parse(name: str | DeviceName) -> DeviceName:
    return name if isinstance(name, DeviceName) else DeviceName.parse(name)
