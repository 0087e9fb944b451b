"""Gets the user's functions, and the modules that they import, to the workers."""

import inspect
import io
import logging
import os
import site
import sys
import sysconfig
import threading
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import ray
from ray import cloudpickle

from actors.code import Code
from cluster.core import wording
from cluster.core.callers import is_own_file
from cluster.core.errors import InvalidArgumentError, ResourceExhaustedError
from cluster.job.connection import in_ray_job
from cluster.job.submit_files import CHECKPOINT_FILES, list_files

log = logging.getLogger("podslice")
MOST_SOURCE_BYTES = 100 * 10**6
MOST_DATA_BYTES = 100 << 20
MOST_FOLDERS = 50_000
_pickling = threading.Lock()


class Shipper:
    """Ships the user's folders to the hosts that are not on the driver's node.

    They get the `.py` files of each, and of a program's folder the other files too.
    """

    def __init__(self, launch_folder: str, has_program: bool, nodes: Sequence[str]) -> None:
        self._launch_folder, self._has_program = launch_folder, has_program
        self.nodes = set(nodes)
        self._code: Code | None = None
        self._made_here = os.getpid()
        self._archives: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        self.code()
        return vars(self)

    def move_to(self, nodes: Sequence[str]) -> None:
        """As new objects, since Ray would look for the old on a dead node too, for 10 s a time."""
        if self.nodes.difference(nodes):
            self._archives = {name: ray.put(ray.get(old)) for name, old in self._archives.items()}
        self.nodes = set(nodes)

    def close(self) -> None:
        """A closed job that is still referred to must hold nothing in the object store."""
        self._archives, self._code = {}, None

    def code(self) -> Code:
        if self._code is not None and os.getpid() != self._made_here:
            return self._code  # a task's own modules came from the driver's
        node = ray.get_runtime_context().get_node_id()
        folders = _user_folders()
        if self._launch_folder not in folders:
            folders.insert(0 if self._has_program else len(folders), self._launch_folder)
        if self.nodes - {node}:
            used = _folders_in_use() | ({self._launch_folder} if self._has_program else set())
            for folder in used.intersection(folders) - self._archives.keys():
                self._archives[folder] = ray.put(_zip(Path(folder), self._data_in(folder)))
        self._code = Code(node, tuple(folders), dict(self._archives))
        return self._code

    def _data_in(self, folder: str) -> Collection[Path]:
        """In a Ray job, the job server has brought these to every node."""
        if folder != self._launch_folder or not self._has_program or in_ray_job():
            return ()
        try:
            return list_files(Path(folder), CHECKPOINT_FILES, MOST_DATA_BYTES)
        except (ResourceExhaustedError, OSError) as error:
            log.warning("Going on with only the folder's .py files: %s", error)
            return ()


def put_work(work: Any) -> Any:
    """A module that cannot be imported by its name, such as a test's, travels by value."""
    with _pickling:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = {m for m in _modules_of(work) if m.__name__ not in registered and _is_stray(m)}
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            return ray.put(work)
        except TypeError as error:
            raise InvalidArgumentError(
                f"the function or an argument cannot be sent to the workers: {error}"
            ) from None
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _modules_of(value: Any, depth: int = 0) -> Iterator[ModuleType]:
    """Those of a function and of its direct arguments."""
    if isinstance(value, partial):
        value = [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        for item in items if depth < 3 and len(value) <= 100 else ():
            yield from _modules_of(item, depth + 1)
    else:
        named = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
        if module := sys.modules.get(getattr(named, "__module__", None) or ""):
            yield module


def _is_stray(module: ModuleType) -> bool:
    folder = _import_folder(module)
    if module.__name__ == "__main__" or not _is_users(vars(module).get("__file__")):
        return False
    return folder not in _user_folders()


def _import_folder(module: Any) -> str | None:
    """The folder from which the module's name leads to its file."""
    members = getattr(module, "__dict__", {})
    file, name = members.get("__file__"), members.get("__name__")
    if not (isinstance(file, str) and isinstance(name, str) and _is_users(file)):
        return None
    path = os.path.splitext(os.path.abspath(file))[0].removesuffix(f"{os.sep}__init__")
    if name == "__main__":
        return os.path.dirname(path)
    tail = os.sep + name.replace(".", os.sep)
    return path.removesuffix(tail) if path.endswith(tail) else None


def _folders_in_use() -> set[str]:
    return {folder for module in list(sys.modules.values()) if (folder := _import_folder(module))}


def _user_folders() -> list[str]:
    folders = (os.path.abspath(entry) for entry in sys.path)
    return list(dict.fromkeys(f for f in folders if _is_users(f + os.sep) and os.path.isdir(f)))


def _is_users(path: Any) -> bool:
    return isinstance(path, str) and not path.startswith(_installed()) and not is_own_file(path)


@cache
def _installed() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    folders += [*site.getsitepackages(), site.getusersitepackages()]
    folders.append(str(Path(ray.__file__).parent.parent))
    return tuple(os.path.join(folder, "") for folder in folders)


def _zip(root: Path, data: Collection[Path]) -> bytes:
    archive, size = io.BytesIO(), 0
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as sources:
        for visited, (folder, subfolders, files) in enumerate(os.walk(root)):
            if "pyvenv.cfg" in files or "conda-meta" in subfolders:
                subfolders.clear()
                continue
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for file in (Path(folder, name) for name in files if name.endswith(".py")):
                if file.is_file() and not is_own_file(str(file)):
                    size += file.stat().st_size
                    sources.write(file, file.relative_to(root))
            if size > MOST_SOURCE_BYTES or visited > MOST_FOLDERS:
                raise ResourceExhaustedError(
                    f"{root} is too large to ship to other nodes (the limits are "
                    f"{wording.byte_size(MOST_SOURCE_BYTES)} of .py files and {MOST_FOLDERS:,} "
                    "folders): keep the program in a folder of its own"
                )
        for name in sorted(set(data) - set(map(Path, sources.namelist()))):
            with suppress(FileNotFoundError):  # such as a file of a save that is under way
                sources.write(root / name, name)
    return archive.getvalue()
