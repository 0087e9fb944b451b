"""Brings JAX up on one host, and checks that its devices are those of the launch file."""

import math
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

from cluster.backends.jax_cache import private_cache
from cluster.backends.virtual import Coordinates
from cluster.core import wording
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError
from cluster.core.generations import find_generation, split_slice
from cluster.core.topology import parse_slice

# JAX fails if it cannot have a platform that is listed. Left to choose, it takes the CPU.
_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_INSTALL = {"cpu": "podslice[jax]", "gpu": "jax[cuda13]", "tpu": "podslice[tpu]"}
_GENERATION_OF_KIND = {
    "TPU v2": "v2",
    "TPU v3": "v3",
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
    "TPU7x": "v7x",
}


@dataclass(frozen=True, slots=True)
class Hardware:
    """What the launch file asks for."""

    platform: str
    hosts: int
    devices_each: int
    slice: str | None = None
    is_counted: bool = True  # false if `devices_each` is only the default
    slices: int = 1


def free_endpoint(address: str) -> str:
    """`host:port`, with a port that is free on this node now."""
    is_v6 = ":" in address
    with socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET) as probe:
        probe.bind((address, 0))
        port = probe.getsockname()[1]
    return f"[{address}]:{port}" if is_v6 else f"{address}:{port}"


def start_distributed(
    wanted: Hardware, rank: int, coordinator: str, timeout: float, heartbeat: float
) -> tuple[int, list[Any]]:
    """This process's index, and the job's devices by host. A process can do this only once."""
    jax = _import_jax(wanted.platform)
    _choose_platform(jax, wanted, wanted.devices_each)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # GPU hosts tune kernels together, so one with a cache hit would leave the rest waiting.
    may_cache = wanted.platform != "gpu" or wanted.hosts == 1
    if (
        may_cache
        and jax.config.jax_enable_compilation_cache
        and (cache := private_cache()) is not None
    ):
        from cluster.core.jax_internals import use_compilation_cache

        use_compilation_cache(cache)
    if rank != 0:
        _wait_for_listener(coordinator, timeout)
    jax.distributed.initialize(
        coordinator,
        wanted.hosts,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        initialization_timeout=min(math.ceil(timeout), 2**31 - 1),
        # Later than our own verdict: JAX's ends the hosts that are sound, and hides the cause.
        heartbeat_timeout_seconds=min(math.ceil(2 * heartbeat) + 100, 2**31 - 1),
    )
    devices = checked(_find_devices(jax, wanted), wanted)
    return jax.process_index(), devices


def _wait_for_listener(endpoint: str, timeout: float) -> None:
    """JAX's client waits a whole second after a connection that came too early."""
    place, deadline = urlsplit(f"//{endpoint}"), time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError):
            socket.create_connection((place.hostname, place.port or 0), 1).close()
            return
        time.sleep(0.01)


def start_alone(wanted: Hardware) -> list[Any]:
    """The devices of a job that runs in the caller's process, where JAX may be up already."""
    if wanted.hosts > 1:
        raise InvalidArgumentError(
            f"under JAX each host is a process, so {wanted.hosts} hosts cannot run in this one: "
            "leave in_process out, or use one host with more devices_per_host"
        )
    jax = _import_jax(wanted.platform)
    with suppress(RuntimeError):  # JAX is up, and keeps the devices that it has
        _choose_platform(jax, wanted, max(wanted.devices_each, jax.config.jax_num_cpu_devices))
    devices = _find_devices(jax, wanted)
    if wanted.platform != "cpu":
        return checked(devices, wanted)
    if len(devices) < wanted.devices_each:
        raise FailedPreconditionError(
            f"the job needs {wanted.devices_each} devices, but JAX is already up in this process "
            f"with {len(devices)}: start the job before using JAX, or set "
            f"JAX_NUM_CPU_DEVICES={wanted.devices_each}"
        )
    return devices[: wanted.devices_each]


def checked(devices: Sequence[Any], wanted: Hardware) -> list[Any]:
    """`devices` by host, if they are what the launch file asks for."""
    hosts: dict[int, list[Any]] = {}
    for device in sorted(devices, key=lambda each: (each.process_index, each.id)):
        hosts.setdefault(device.process_index, []).append(device)
    kinds = sorted({device.device_kind for device in devices})
    if len(kinds) > 1:
        raise FailedPreconditionError(
            f"the hosts have devices of several kinds ({', '.join(kinds)}): "
            "choose nodes of one kind, with `resources`"
        )
    if wanted.platform == "tpu" and wanted.slice:
        _check_slices([device for own in hosts.values() for device in own], wanted)
    if len(hosts) != wanted.hosts:
        raise FailedPreconditionError(
            f"the launch file has {wording.count(wanted.hosts, 'host')}, but JAX finds "
            f"{kinds[0]} devices on {len(hosts)}: correct `hosts` or `slice`"
        )
    for host, own in hosts.items():
        if len(own) != wanted.devices_each:
            says = wanted.devices_each if wanted.is_counted else "no number, which means 1"
            raise FailedPreconditionError(
                f"host {host} has {wording.count(len(own), f'{kinds[0]} device')}, but the launch "
                f"file gives {says}: write `devices_per_host: {len(own)}`"
                + (", or the `slice` that these hosts form" if wanted.platform == "tpu" else "")
            )
    return [device for own in hosts.values() for device in own]


def places_of(devices: Sequence[Any], slices: int = 1) -> list[Coordinates] | None:
    """Each device's (x, y, z, core), with the slices stacked along z. None if they have none."""
    places: list[Coordinates] = []
    for start in range(0, len(devices), each := len(devices) // slices):
        own = devices[start : start + each]
        found = [(*getattr(d, "coords", ()), getattr(d, "core_on_chip", 0)) for d in own]
        if any(len(place) != 4 for place in found) or len(set(found)) < len(found):
            return None
        x0, y0, z0, core0 = map(min, zip(*found, strict=True))
        z0 -= max((z + 1 for _, _, z, _ in places), default=0)
        places += [(x - x0, y - y0, z - z0, core - core0) for x, y, z, core in found]
    return places


def _check_slices(by_host: Sequence[Any], wanted: Hardware) -> None:
    slices = [list(own) for _, own in groupby(by_host, lambda d: getattr(d, "slice_index", 0))]
    if len(slices) != wanted.slices:
        raise FailedPreconditionError(
            f"the job has {wording.count(wanted.slices, 'slice')}, but JAX finds its hosts in "
            f"{len(slices)}: look for MEGASCALE_* or TPU_* variables in the program's "
            "environment, and remove them"
        )
    for own in slices:
        _check_slice(own, str(wanted.slice))


def _check_slice(devices: Sequence[Any], name: str) -> None:
    kind, planned = devices[0].device_kind, parse_slice(name).mesh_shape
    if _GENERATION_OF_KIND.get(kind) != find_generation(split_slice(name)[0]).name:
        raise FailedPreconditionError(
            f"the launch file says `slice: {name}`, but the devices are {kind}: "
            "correct `slice`, or run on that generation"
        )
    if places := places_of(devices):
        *chips, cores = actual = tuple(max(axis) + 1 for axis in zip(*places, strict=True))
        if actual != planned:
            raise FailedPreconditionError(
                f"the launch file says `slice: {name}`, with {wording.count(planned[3], 'device')} "
                f"a chip, but JAX finds {'x'.join(map(str, chips))} chips with {cores}: "
                "correct `slice`, or run on a slice of that shape"
            )


def _import_jax(platform: str) -> Any:
    try:
        import jax
    except ImportError as error:
        raise FailedPreconditionError(
            f"`backend: jax` needs JAX, which cannot be imported ({error}): "
            f"run `pip install '{_INSTALL[platform]}'` on every node"
        ) from None
    return jax


def _choose_platform(jax: Any, wanted: Hardware, cpu_devices: int) -> None:
    if wanted.platform == "cpu":
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    if wanted.platform == "cpu" or not jax.config.jax_platforms:
        jax.config.update("jax_platforms", _PLATFORMS[wanted.platform])


def _find_devices(jax: Any, wanted: Hardware) -> list[Any]:
    platform = wanted.platform
    try:
        devices = list(jax.devices(platform))
        if platform == "cpu" or jax.default_backend() == platform:
            return devices
        found = f"it computes on {jax.default_backend()}"
    except RuntimeError as error:
        # Without JAX's advice to let it choose a platform, which is the fall back to the CPU.
        found = str(error).partition(" (set JAX_PLATFORMS")[0].rstrip(".")
    raise FailedPreconditionError(
        f"the launch file says `platform: {platform}`, but JAX has no {platform.upper()} to use "
        f"({found}). Run on nodes that have one, with `{_INSTALL[platform]}` installed and "
        "JAX_PLATFORMS unset; or write `platform: cpu` for virtual devices"
    )
