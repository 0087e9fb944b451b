"""The keys of a launch file, and the rules between them."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)

from cluster.config import values
from cluster.config.origin import Origin
from cluster.core.errors import InvalidArgumentError
from cluster.core.topology import Topology, parse_slice

_SIZE_KEYS = ("slice", "slices", "hosts", "devices_per_host")
_DEFAULT_CPU_STEPS = 100
_MAX_CPUS, _MAX_THREADS = 4096, 1024  # as in `Context`
_CODE: TypeAdapter[str] = TypeAdapter(values.Code)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class BestConfig(Section):
    metric: values.Filled
    count: values.Positive = 1
    mode: Literal["min", "max"] = "min"


class CheckpointsConfig(Section):
    directory: values.Filled
    keep: values.Positive | None = None
    keep_every: values.Positive | None = None
    keep_best: BestConfig | None = None
    may_change: values.ArgumentNames = ()


class ContextConfig(Section):
    """The arguments of each host's `Context`."""

    cpus: Annotated[values.Positive, Field(le=_MAX_CPUS)] = 1
    placement: Literal["silent", "warn", "explicit", "silent_for_int32"] = "silent"
    asynchronous: values.Switch = False
    intra_op_threads: Annotated[values.Count, Field(le=_MAX_THREADS)] = 0
    inter_op_threads: Annotated[values.Count, Field(le=_MAX_THREADS)] = 0
    fallback: Literal["tf"] | None = None


class DeviceConfig(Section):
    """A custom device, made by `device(**args)`. With no arguments, the text alone will do."""

    device: values.Code
    args: dict[str, Any] = {}

    def __str__(self) -> str:
        return self.device


def _device(value: object) -> object:
    """Checks only the form that was written, where a union would report on both."""
    is_long = isinstance(value, Mapping | DeviceConfig)
    return DeviceConfig.model_validate(value) if is_long else _CODE.validate_python(value)


_Count = Annotated[values.Positive, Field(le=values.RESOURCE_STEPS)]
_COUNT: TypeAdapter[int] = TypeAdapter(_Count)


class Range(Section):
    """The job runs on as many hosts, or slices, as there is room for."""

    min: _Count
    max: _Count

    @field_validator("max")
    @classmethod
    def _is_not_below_min(cls, most: int, info: ValidationInfo) -> int:
        if most < info.data.get("min", 0):
            raise ValueError(f"{most} is less than min, which is {info.data['min']}")
        return most


def _count_or_range(value: object) -> int | Range:
    if isinstance(value, Mapping | Range):
        return Range.model_validate(value)
    if isinstance(value, list | tuple) or re.fullmatch(r"\d+ *(-|:|\.\.) *\d+", str(value)):
        raise ValueError(values.wrong("a number, or a range as in {min: 2, max: 4}", value))
    return _COUNT.validate_python(value)


def _most(count: int | Range | None) -> int:
    return count.max if isinstance(count, Range) else count or 1


class JobConfig(Section):
    """A checked launch file. The fields hold its keys, expanded; the properties what follows."""

    # A validator sees only the fields above its own, so the order matters.
    name: values.Name = "job"
    slice: values.Slice | None = None
    slices: Annotated[int | Range, BeforeValidator(_count_or_range)] = 1
    hosts: Annotated[int | Range, BeforeValidator(_count_or_range)] | None = None
    devices_per_host: values.Positive | None = None
    backend: Literal["numpy", "jax"] = "numpy"
    platform: Literal["cpu", "gpu", "tpu"] = "cpu"
    mesh: dict[values.AxisName, values.AxisSize] = {"x": -1}
    program: values.Code | None = None
    args: dict[str, Any] = {}
    checkpoints: CheckpointsConfig | None = None
    output: values.Filled | None = None
    restarts: values.Count = 0
    init_timeout: values.Seconds = 300.0
    hang_timeout: values.Seconds = 1800.0
    heartbeat_timeout: values.Seconds = 60.0
    env: dict[values.VariableName, values.Text] = {}
    runtime_env: dict[str, Any] = {}
    resources: dict[values.ResourceName, values.Amount] | None = None
    context: ContextConfig = ContextConfig()
    custom_devices: dict[
        values.DeviceType, Annotated[str | DeviceConfig, BeforeValidator(_device)]
    ] = {}

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def folder(self) -> Path:
        """The absolute folder that relative paths start from."""
        return self._origin.folder

    @property
    def is_named(self) -> bool:
        """Whether `name` was given, and is not a default."""
        return "name" in self.model_fields_set and self.name != self._origin.default_name

    @property
    def topology(self) -> Topology:
        """With a range, that of the most hosts that the mesh allows."""
        hosts = self.host_counts[0] if isinstance(self.hosts, Range) else self.hosts
        return _topology(self.slice, hosts, self.devices_per_host, self.slice_count)

    @property
    def slice_count(self) -> int:
        """With a range, the most."""
        return _most(self.slices)

    @property
    def hosts_per_slice(self) -> int:
        return self.host_count // self.slice_count

    @property
    def host_count(self) -> int:
        return self.topology.num_tasks

    @property
    def host_counts(self) -> list[int]:
        """The numbers of hosts that the job can run on, largest first."""
        if isinstance(self.slices, Range):
            counts = range(self.slices.max, self.slices.min - 1, -1)
            return [count * self.hosts_per_slice for count in counts]
        if not isinstance(self.hosts, Range):
            return [self.host_count]
        return _host_counts(self.hosts, self.devices_per_host, self.mesh)

    def with_hosts(self, count: int) -> "JobConfig":
        """The same job, with no range left in it."""
        size = {"slices": count // self.hosts_per_slice} if self.slice else {"hosts": count}
        return self.model_copy(update=size)

    @property
    def local_device_count(self) -> int:
        return self.topology.devices_per_task

    @property
    def mesh_axes(self) -> dict[str, int]:
        """`mesh`, with -1 resolved."""
        return _fit(self.mesh, self.topology)

    @property
    def device_configs(self) -> dict[str, DeviceConfig]:
        """`custom_devices`, each in the long form."""
        return {
            kind: DeviceConfig(device=entry) if isinstance(entry, str) else entry
            for kind, entry in self.custom_devices.items()
        }

    @property
    def job_name(self) -> str:
        """`name` as it stands in device names."""
        word = re.sub("[^A-Za-z0-9_]", "_", self.name)
        return word if word[0].isalpha() else f"job_{word}"

    @property
    def host_resources(self) -> dict[str, float]:
        """What each host reserves, without zeros. By default all hosts together fit one CPU."""
        gpus = {"GPU": float(self.local_device_count)} if self.platform == "gpu" else {}
        if self.resources is not None:
            return {name: amount for name, amount in self.resources.items() if amount} | gpus
        steps = min(_DEFAULT_CPU_STEPS, max(1, values.RESOURCE_STEPS // self.host_count))
        return {"CPU": steps / values.RESOURCE_STEPS} | gpus

    @field_validator(
        "mesh", "args", "env", "runtime_env", "context", "custom_devices", mode="before"
    )
    @classmethod
    def _empty_section_is_default(cls, value: object, info: ValidationInfo) -> object:
        if value is None:
            return cls.model_fields[str(info.field_name)].get_default()
        return value

    @field_validator("slices")
    @classmethod
    def _slices_have_a_shape(cls, slices: int | Range, info: ValidationInfo) -> int | Range:
        if _most(slices) != 1 and "slice" in info.data:
            if info.data["slice"] is None:
                raise ValueError("say what each slice is, as in slice: v4:2x2x2")
            try:
                _topology(info.data["slice"], None, None, _most(slices))
            except InvalidArgumentError as error:
                raise ValueError(str(error)) from None
        return slices

    @field_validator("hosts", "devices_per_host")
    @classmethod
    def _agrees_with_slice(cls, count: Any, info: ValidationInfo) -> Any:
        if count is None:
            return None
        if info.field_name == "hosts" and _most(info.data.get("slices", 1)) != 1:
            raise ValueError("slice and slices say how many hosts there are; remove hosts")
        if info.data.get("slice") and isinstance(count, Range):
            raise ValueError("a slice has a fixed number of hosts; remove one of the two keys")
        if info.data.get("slice"):
            topology = _topology(info.data["slice"], None, None)
            actual = topology.num_tasks if info.field_name == "hosts" else topology.devices_per_task
            if count != actual:
                raise ValueError(
                    f"slice {info.data['slice']} makes this {actual}, not {count}; remove one of "
                    f"the two keys (as an override, slice=null or {info.field_name}=null)"
                )
        elif info.field_name == "devices_per_host":
            try:
                _topology(None, info.data.get("hosts"), count)
            except InvalidArgumentError as error:
                raise ValueError(str(error)) from None
        return count

    @field_validator("platform")
    @classmethod
    def _backend_has_platform(cls, platform: str, info: ValidationInfo) -> str:
        if platform != "cpu" and info.data.get("backend") == "numpy":
            raise ValueError(f"NumPy runs only on cpu; for {platform}, add backend: jax")
        if platform == "tpu" and info.data.get("slice", "wrong") is None:
            raise ValueError("a TPU job takes a whole slice; name it, as in slice: v4:2x2x2")
        return platform

    @field_validator("mesh")
    @classmethod
    def _mesh_fits(cls, mesh: dict[str, int], info: ValidationInfo) -> dict[str, int]:
        if not mesh:
            raise ValueError("needs at least one axis, as in {x: -1}")
        if list(mesh.values()).count(-1) > 1:
            raise ValueError("only one axis can be -1; give the others a size")
        if isinstance(info.data.get("hosts"), Range) and -1 not in mesh.values():
            raise ValueError("the number of hosts may change, so one axis must be -1")
        if all(key in info.data for key in _SIZE_KEYS):
            slice, slices, hosts, devices = (info.data[key] for key in _SIZE_KEYS)
            if _most(slices) != 1:
                _check_spans(mesh, slice, slices)
            elif not isinstance(hosts, Range):
                _fit(mesh, _topology(slice, hosts, devices))
            elif not _host_counts(hosts, devices, mesh):
                raise ValueError(
                    f"needs a multiple of {_fixed(mesh)} devices, which no number of hosts from "
                    f"{hosts.min} to {hosts.max} has ({devices or 1} per host); change the sizes "
                    "other than -1, hosts or devices_per_host"
                )
        return mesh

    @field_validator("custom_devices")
    @classmethod
    def _types_differ(cls, devices: dict[str, Any]) -> dict[str, Any]:
        firsts: dict[str, str] = {}
        for kind in devices:
            if (first := firsts.setdefault(kind.upper(), kind)) != kind:
                raise ValueError(f"{first} and {kind} are both the type {kind.upper()}; rename one")
        return devices

    @field_validator("runtime_env")
    @classmethod
    def _variables_are_text(cls, runtime_env: dict[str, Any]) -> dict[str, Any]:
        variables = runtime_env.get("env_vars", {})
        if not isinstance(variables, Mapping) or not all(
            isinstance(part, str) for item in variables.items() for part in item
        ):
            raise ValueError(values.wrong("env_vars to map names to text", variables))
        return runtime_env

    @field_validator("resources")
    @classmethod
    def _reserves_something(cls, resources: dict[str, float] | None) -> dict[str, float] | None:
        if resources is not None and not any(resources.values()):
            raise ValueError("Ray cannot reserve nothing; write {CPU: 0.01}, or remove the key")
        return resources

    @field_validator("resources")
    @classmethod
    def _leaves_accelerators_to_platform(cls, resources: Any, info: ValidationInfo) -> Any:
        name = info.data.get("platform", "cpu").upper()
        if name != "CPU" and name in (resources or {}):
            key = "slice" if name == "TPU" else "devices_per_host"
            raise ValueError(f"on this platform {key} says how many {name}s; remove {name} here")
        return resources


@lru_cache(maxsize=16)
def _topology(
    slice: str | None, hosts: int | Range | None, devices_per_host: int | None, slices: int = 1
) -> Topology:
    if slice:
        return parse_slice(slice).stacked(slices)
    return Topology.for_hosts(_most(hosts), devices_per_host or 1)


def _check_spans(mesh: Mapping[str, int], slice: str, slices: int | Range) -> None:
    """The first axis spans the slices, and every other one stays inside each."""
    (first, size), *others = mesh.items()
    each = _topology(slice, None, None).device_coordinates[..., 0].size
    if isinstance(slices, Range):
        fits, need = size == -1, "-1, since their number may change"
    else:
        fits, need = size == -1 or size % slices == 0, f"a multiple of {slices}"
    inside = _fixed(dict(others))
    if not fits or each % inside:
        cure = f"{first}: -1"
        if each % inside:
            cure += f", and make the other sizes divide the {each} devices of one slice"
        elif -1 in dict(others).values():
            cure += ", and give each other axis a size"
        raise ValueError(
            f"the first axis alone spans the slices, so its size must be {need}; write {cure}"
        )
    if not isinstance(slices, Range):
        _fit(mesh, _topology(slice, None, None, slices))


def _fixed(mesh: Mapping[str, int]) -> int:
    return math.prod(size for size in mesh.values() if size != -1)


def _host_counts(hosts: Range, devices: int | None, mesh: Mapping[str, int]) -> list[int]:
    step = _fixed(mesh) // math.gcd(_fixed(mesh), devices or 1)
    return list(range(hosts.max - hosts.max % step, hosts.min - 1, -step))


def _fit(mesh: Mapping[str, int], topology: Topology) -> dict[str, int]:
    devices = topology.num_tasks * topology.devices_per_task
    fixed = _fixed(mesh)
    axes = {name: devices // fixed if size == -1 else size for name, size in mesh.items()}
    if math.prod(axes.values()) == devices:
        return axes
    *leading, last = mesh
    if -1 in mesh.values():
        need, cure = f"a multiple of {fixed}", f"the sizes other than -1 must divide {devices}"
    elif devices % math.prod(mesh[name] for name in leading) == 0:
        need, cure = str(fixed), f"write {last}: -1 to take the rest"
    else:
        need, cure = str(fixed), f"the sizes must multiply to {devices}"
    sizes = ", ".join(f"{name}: {size}" for name, size in mesh.items())
    raise ValueError(
        f"{{{sizes}}} needs {need} devices, but the job has {devices} ({topology.num_tasks} x "
        f"{topology.devices_per_task} per host); {cure}, or change slice, hosts or devices_per_host"
    )
