"""A restore with no `like`: every stored tensor becomes a named variable."""

import hashlib
import logging
from collections.abc import Collection, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from cluster.checkpoint.distributed.loading import Contents, Want
from cluster.checkpoint.distributed.renaming import as_seen, stored_names
from cluster.checkpoint.distributed.restoring import Load, Options, Selection
from cluster.checkpoint.leaves.handler import Target
from cluster.comm.group import Group
from cluster.core import wording
from cluster.core.errors import Naming
from cluster.layout import Layout, choose
from cluster.spmd import MeshDevice
from cluster.spmd.leaves import MeshLeaves

log = logging.getLogger("podslice")


def restore_variables(
    device: MeshDevice,
    group: Group,
    load: Load,
    options: Options,
    required: Collection[str],
    even: bool,
) -> list[str]:
    """Returns their names, which must include the `required`. No variable changes on failure."""
    rules = options.sharding
    # The order of patterns may come from a set, and so differ where it does not matter.
    told = sorted(map(repr, rules.items())) if isinstance(rules, Mapping) else rules
    digest = hashlib.blake2b(repr(told).encode(), digest_size=6).hexdigest()
    own = {name: (v.shape, v.dtype, v.layout.sharding) for name, v in device.variables.items()}
    # Host 0's variables count, since a run that failed may have left the hosts unlike.
    signature = f"restore({load.path!r}, shardings {digest})"
    declared, required = group.broadcast(signature, (own, set(required)))
    leaves, layouts = MeshLeaves(device), dict[str, Layout]()
    target_in = cache(leaves.target_in)
    selections: list[Selection] = []

    def target(name: str, shape: Any, dtype: Any) -> Target:
        shape, dtype, sharding = declared.get(name, (shape, dtype, ()))
        if name not in layouts:
            layouts[name] = device.layout_for(sharding, shape)
        return target_in(layouts[name], shape, dtype)

    def select(contents: Contents) -> Mapping[str, Want]:
        stored = stored_names(declared, options.rename)
        seen = as_seen(contents.tensors, stored)
        infos = {name: contents.info(there) for name, there in seen.items()}
        shapes = {name: i.shape for name, i in infos.items() if isinstance(i.dtype, np.dtype)}
        selection = Selection(contents, options)
        selection.check_names(stored, required, [seen[name] for name in shapes])
        if load.rank == 0 and (unmatched := choose.unmatched(rules, shapes)):
            patterns = wording.some(sorted(unmatched))
            log.warning("%s has no tensor that the pattern %s matches", contents.path, patterns)
        layouts.clear()
        layouts.update(choose.by_rules(device.mesh, rules, shapes, even=even))
        for name in seen:
            if name in shapes or name in required:
                selection.add(name, seen[name], partial(target, name))
        if load.rank == 0 and (opaque := seen.keys() - shapes.keys()):
            names = wording.some(sorted(opaque))
            log.warning("%s holds no array for %s, so that is left out", contents.path, names)
        selections[:] = [selection]
        return selection.wants

    arrays = load.read(select)
    [selection] = selections
    selection.convert(load, arrays)
    values = {}
    for name, want in selection.wants.items():
        with Naming("restore", name):
            values[name] = leaves.hold(layouts[name], want.target, arrays.pop(name))
    for name, value in values.items():
        device.define(name, value)
    if load.rank == 0:
        selection.tell()
    return list(values)
