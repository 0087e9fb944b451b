"""The ranks' side of a directory's preflight: each must be able to write its own shards."""

import os
from functools import partial

from cluster.checkpoint.directory import preflight
from cluster.checkpoint.directory.preflight import Stage
from cluster.checkpoint.directory.run_directory import DirectorySpec
from cluster.checkpoint.distributed.disks import SHARING_CURE
from cluster.checkpoint.distributed.save_group import SaveGroup, Standalone
from cluster.comm.group import Group
from cluster.core.errors import FailedPreconditionError
from cluster.storage.files import DISK, is_url

_SIGNATURE = "the check of the checkpoints' storage"


def check_storage(ranks: SaveGroup, group: Group, spec: DirectorySpec, stage: Stage) -> None:
    """Collective. Raises if this group is going to save to the directory, and could not."""
    directory, who = spec.path, f"{ranks.noun} {ranks.rank}"
    if not group.on_first(_SIGNATURE, partial(ranks.commit, "ask", spec, "preflight", stage)):
        return
    is_standalone, marker = isinstance(ranks, Standalone), None
    here = partial(ranks.disks.here, directory)
    if not is_url(directory):
        if not is_standalone or ranks.size == 1:
            return  # a job's host that cannot write there streams to the driver's node
        place = partial(preflight.place_marker, directory)
        marker = group.on_first(_SIGNATURE, partial(here, place))

    def check() -> None:
        if is_standalone and ranks.rank == 0:
            return  # it is the committer
        if marker is not None and not DISK.is_file(marker):
            raise FailedPreconditionError(
                f"{who} does not see what rank 0 has made in {os.path.dirname(marker)}, so "
                f"checkpoints cannot be saved to {directory}: {SHARING_CURE}"
            )
        with preflight.unless_away(directory):
            preflight.probe(directory, f"That is on {who}: every {ranks.noun} writes there")

    try:
        group.on_every(_SIGNATURE, partial(here, check))
    finally:
        if marker is not None and ranks.rank == 0:
            here(partial(DISK.discard, marker))
