"""Compares the blocks that several hosts hold, of a tensor that each made its part of."""

from functools import lru_cache

from cluster.checkpoint.pieces.checksum import fingerprint
from cluster.core.callers import user_line
from cluster.core.errors import InvalidArgumentError
from cluster.layout import Block, Layout
from cluster.layout.hosts import Hosts
from cluster.spmd.device import MeshDevice
from cluster.spmd.shards import Shards


def compare_shared_blocks(device: MeshDevice, shards: Shards, what: str) -> None:
    """Collective only if some blocks are on several hosts, and others are not on all."""
    if not device.replicas.is_needed:
        return
    held, distinct = _holdings(shards.layout, device.hosts)
    if held == distinct:
        return
    own = {block: fingerprint(array) for block, array in shards.blocks.items()}
    if held == distinct * device.hosts.count:
        digest = hash(tuple(sorted(own.items())))
        shards.lineage = device.replicas.note(what, digest, shards.dtype, shards.shape)
        return
    peers = [host for host in range(device.hosts.count) if host != device.host]
    heard = device.collectives.router.swap(f"variable({shards})", dict.fromkeys(peers, own), peers)
    first: dict[Block, tuple[int, int]] = {}
    for host, digests in sorted({**heard, device.host: own}.items()):
        for block, digest in digests.items():
            twin, expected = first.setdefault(block, (host, digest))
            if digest != expected:
                raise InvalidArgumentError(
                    f"hosts {twin} and {host} both hold the block at {shards.box(block)}, but its "
                    f"function gave them different values, at {user_line()}: let it depend on "
                    "the slices alone, and give random numbers a seed"
                )


@lru_cache(maxsize=256)
def _holdings(layout: Layout, hosts: Hosts) -> tuple[int, int]:
    """How many blocks the hosts hold in all, and how many of those are distinct."""
    blocks = [b for host in range(hosts.count) for b in layout.blocks_on(hosts.devices(host))]
    return len(blocks), len(set(blocks))
