"""References to a user's code: `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import os
import sys
import sysconfig
import threading
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from cluster.config import by_path
from cluster.config.problems import did_you_mean
from cluster.core.errors import InvalidArgumentError, NotFoundError

_importing = threading.RLock()


@dataclass(frozen=True, slots=True)
class Reference:
    """A file or a module, and the name of something in it."""

    source: str
    attribute: str

    @classmethod
    def parse(cls, written: object) -> "Reference":
        """From the text, or from an entry of `custom_devices` in either form."""
        text = str(written)
        source, _, attribute = text.rpartition(":")
        reference = cls(source.strip(), attribute.strip())
        if _is_dotted(reference.attribute) and (reference.is_file or _is_dotted(reference.source)):
            return reference
        example = f"{text}:main" if text.endswith(".py") else "train.py:main"
        raise InvalidArgumentError(
            f"{text!r} is not FILE.py:NAME or PACKAGE.MODULE:NAME; write it like {example}"
        )

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py")

    def find_file(self, folder: Path) -> Path:
        path = folder / os.path.expanduser(self.source)
        if os.path.isfile(path):
            return path.resolve()
        try:
            neighbours = [name for name in os.listdir(path.parent) if name.endswith(".py")]
        except (OSError, ValueError):
            neighbours = []
        hint = did_you_mean(path.name, neighbours)
        if "\\" in self.source:
            hint = "; separate folders with /"
        raise NotFoundError(f"there is no file {path}{hint}")


def load_reference(text: str, folder: str | os.PathLike[str]) -> object:
    """Import what `text` names. Files, and modules found nowhere else, are sought in `folder`.

    A file runs once in a process. Whatever the user's code raises on import passes through.
    """
    reference = Reference.parse(text)
    folder = Path(folder).absolute()
    with _importing:
        importlib.invalidate_caches()
        if reference.is_file:
            found: object = _import_file(reference.find_file(folder))
        else:
            found = _import_module(reference.source, folder)
    for name in reference.attribute.split("."):
        try:
            found = getattr(found, name)
        except AttributeError:
            hint = did_you_mean(name, (n for n in dir(found) if not n.startswith("__")))
            raise NotFoundError(
                f"{reference.source} defines no {reference.attribute!r}{hint}"
            ) from None
    return found


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _import_module(name: str, folder: Path) -> ModuleType:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, but something that it imports is not
        raise NotFoundError(
            f"there is no module {error.name!r}: install it on every host, put it in {folder}, "
            "or name a file, as in train.py:main"
        ) from None


def _import_file(path: Path) -> ModuleType:
    """Under a name by which a spawned child, which is given `sys.path`, can import it too."""
    folder = str(path.parent)
    if path.stem in sys.stdlib_module_names:
        _put_behind_stdlib(folder)
    elif folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(path.stem if _is_named(path) else by_path.module_name(path))


def _put_behind_stdlib(folder: str) -> None:
    """Or a child's own `import queue` would run a program that is called queue.py."""
    others = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    stdlib = {sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED")}
    end = max((at + 1 for at, entry in enumerate(others) if entry in stdlib), default=len(others))
    sys.path[:] = [*others[:end], folder, *others[end:]]


def _is_named(path: Path) -> bool:
    """Whether importing the file's stem gives this file."""
    name = path.stem
    if "." in name or name in sys.stdlib_module_names or by_path.module_name(path) in sys.modules:
        return False
    if name in sys.modules:
        owner = getattr(sys.modules[name], "__file__", None)
    else:
        owner = getattr(importlib.util.find_spec(name), "origin", None)
    return owner is not None and Path(owner).resolve() == path
