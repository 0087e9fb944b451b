"""The files that go with a graph. They are written so that a failure damages nothing."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster.checkpoint.formats.bundle.names import index_file, prefix_of
from cluster.core import errors
from cluster.core.protos.saved_model_pb2 import SaverDef
from cluster.core.wording import some
from cluster.graph.model import Graph
from cluster.storage.files import DISK, URL, replace_file, storage_for, temporary, write_new_file
from cluster.storage.posix import explained

MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
VARIABLES = "variables/variables"
_OUTDATED = (*MODEL_FILES, "fingerprint.pb")  # by a new graph
_STANDARD = {*_OUTDATED, "variables", "assets", "assets.extra", "debug", "keras_metadata.pb"}
_V1_SHARD = re.compile(r"-[0-9]{5}(-of-[0-9]{5})")
_ANY_SHARD = "-?????"


def find_checkpoint(prefix: str, saver: SaverDef) -> str | None:
    """What `saver` restores from: a bundle's prefix, a V1 file, or a wildcard for V1 shards."""
    storage = storage_for(prefix)
    if storage.is_file(index_file(prefix)):
        return prefix
    if saver.version == SaverDef.V2:
        return None
    if storage.is_file(prefix):
        return prefix
    directory, stem = os.path.split(prefix)
    for name in sorted(storage.names_in(directory)):
        if name.startswith(stem) and (shard := _V1_SHARD.fullmatch(name, len(stem))):
            return prefix + _ANY_SHARD + shard[1]
    return None


def write_model(g: Graph, directory: str, name: str, content: bytes) -> None:
    """Makes `directory` a SavedModel whose file `name` has `content`."""
    _require_local(directory, g.directory, g.checkpoint)
    target = Path(os.path.realpath(directory))
    source = None if g.directory is None else Path(os.path.realpath(g.directory))
    with explained("save to", directory):
        if source is not None and target.exists() and target.samefile(source):
            replace_file(str(target / name), content)
            for outdated in set(_OUTDATED) - {name}:
                (target / outdated).unlink(missing_ok=True)
            _sync(target)
            return
        _check_target(target, source, g.checkpoint)
        DISK.make_directories(str(target.parent))
        staged = Path(temporary(str(target)))
        staged.mkdir()
        try:
            if source is not None:
                _copy_folder(source, staged)
            elif g.checkpoint is not None:
                _copy_variables(g.checkpoint, staged)
            if g.checkpoint is not None and not os.path.isfile(index_file(f"{staged}/{VARIABLES}")):
                raise errors.NotFoundError(f"the variables at {g.checkpoint} are gone")
            write_new_file(str(staged / name), content)
            _sync(staged)
            _swap(staged, target)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def checkpoint_beside(g: Graph, prefix: str) -> Iterator[None]:
    """Copies the variables to `prefix`, and takes them away again if the block fails."""
    made: list[str] = []
    try:
        if g.restore is not None and g.restore.prefix != prefix:
            _require_local(prefix, g.restore.prefix)
            with explained("copy the variables to", prefix):
                _copy_checkpoint(g.restore.prefix, prefix, made)
        yield
    except BaseException:
        for path in reversed(made):
            storage_for(path).discard(path)
        raise


def _copy_checkpoint(source: str, prefix: str, made: list[str]) -> None:
    copies = {path: prefix + suffix for path, suffix in _files(source).items()}
    if index_file(prefix) not in copies.values() and os.path.lexists(index_file(prefix)):
        raise errors.AlreadyExistsError(f"{prefix} is another checkpoint: choose another name")
    for old, new in copies.items():
        if os.path.lexists(new) and not filecmp.cmp(old, new, shallow=False):
            raise errors.AlreadyExistsError(
                f"{new} belongs to another checkpoint: move that away, or choose another name"
            )
    if not URL.match(prefix):
        DISK.make_directories(os.path.dirname(prefix))
    for old, new in copies.items():
        if not os.path.lexists(new):
            made.append(staged := temporary(new))
            _copy_file(Path(old), Path(staged))
            made.append(new)
            os.rename(staged, new)


def _files(checkpoint: str) -> dict[str, str]:
    """Each file, and what it adds to the prefix. A bundle's index, which commits it, comes last."""
    if os.path.isfile(index_file(checkpoint)):
        directory, stem = os.path.split(checkpoint)
        names = sorted(name for name in os.listdir(directory) if prefix_of(name) == stem)
        return {os.path.join(directory, name): name[len(stem) :] for name in names}
    prefix, is_sharded, count = checkpoint.rpartition(f"{_ANY_SHARD}-of-")
    if not is_sharded:
        return {checkpoint: ""}
    suffixes = [f"-{shard:05d}-of-{count}" for shard in range(int(count))]
    return {prefix + suffix: suffix for suffix in suffixes}


def _require_local(*paths: str | None) -> None:
    for path in paths:
        if path is not None and URL.match(path):
            raise errors.UnimplementedError(
                f"a model's files are copied only between local folders, and {path} is not one: "
                "copy the model to this machine, and the result back"
            )


def _check_target(target: Path, source: Path | None, checkpoint: str | None) -> None:
    if source is not None and target.is_relative_to(source):
        raise errors.InvalidArgumentError(f"{target} is inside the model itself: save beside it")
    for needed in (source, checkpoint and index_file(checkpoint), os.curdir):
        if needed and Path(os.path.realpath(needed)).is_relative_to(target):
            raise errors.InvalidArgumentError(
                f"saving would replace {target}, and with it {os.path.abspath(needed)}: "
                "name a new folder"
            )
    if not target.exists():
        return
    if not target.is_dir():
        raise errors.AlreadyExistsError(
            f"{target} is a file: end the name in .pb, .pbtxt or .meta, or name a new folder"
        )
    foreign = set(os.listdir(target))
    if foreign.intersection(MODEL_FILES):
        foreign -= _STANDARD.union(os.listdir(source) if source else ())
    if foreign:
        raise errors.AlreadyExistsError(
            f"{target} holds {some(sorted(foreign))}, which saving would delete: name a new folder"
        )


def _copy_variables(prefix: str, folder: Path) -> None:
    files = _files(prefix)
    if index_file(prefix) not in files and all(map(os.path.exists, files)):
        raise errors.UnimplementedError(
            f"a SavedModel cannot hold the V1 checkpoint {prefix}: save to a .meta file"
        )
    (folder / VARIABLES).parent.mkdir()
    for path, suffix in files.items():
        _copy_file(Path(path), folder / (VARIABLES + suffix))
    _sync((folder / VARIABLES).parent)


def _copy_folder(source: Path, target: Path) -> None:
    """Only links to variables are followed, so that no other outside file is taken along."""
    waiting = [Path()]
    while waiting:
        folder = waiting.pop()
        for name in os.listdir(source / folder):
            part = folder / name
            old, new = source / part, target / part
            if str(part) in _OUTDATED:
                continue
            is_variables = str(part) == "variables" or prefix_of(str(part)) == VARIABLES
            if old.is_symlink() and not is_variables:
                real = Path(os.path.realpath(old))
                inside = real.is_relative_to(source)
                new.symlink_to(os.path.relpath(real, old.parent) if inside else real)
            elif old.is_dir():
                new.mkdir()
                waiting.append(part)
            else:
                _copy_file(old, new)
        _sync(target / folder)


def _copy_file(source: Path, target: Path) -> None:
    if source.exists() and not source.is_file():
        raise errors.InvalidArgumentError(f"{source} is not a plain file: move it out of the model")
    with explained(f"copy {source} to", str(target)):
        shutil.copyfile(source, target)
    _sync(target)


def _swap(staged: Path, target: Path) -> None:
    """The old folder is deleted only once the new one has its name for good."""
    old = Path(temporary(str(target)))
    try:
        if target.exists():
            target.rename(old)
        staged.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise
    _sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def _sync(path: Path) -> None:
    DISK.sync(str(path))
