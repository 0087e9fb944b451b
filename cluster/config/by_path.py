"""A package whose submodules are files anywhere: each name spells out its file's path.

It is for a program whose stem cannot be imported, such as train_lr0.1.py. Importing a submodule
imports this first, which installs the finder, so a spawned child can unpickle its functions.
"""

import os
import re
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location

__path__: list[str] = []


def module_name(path: str | os.PathLike[str]) -> str:
    """Each byte other than an ASCII letter or digit is written as _ and two hex digits."""
    spelled = re.sub(rb"[^A-Za-z0-9]", lambda byte: b"_%02x" % byte[0][0], os.fsencode(path))
    return f"{__name__}.{spelled.decode()}"


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, spelled = name.rpartition(".")
        if package != __name__:
            return None
        raw = re.sub(rb"_([0-9a-f]{2})", lambda code: bytes([int(code[1], 16)]), spelled.encode())
        file = os.fsdecode(raw)
        if not os.path.isabs(file) or not os.path.isfile(file):
            return None
        loader = SourceFileLoader(name, file)
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=None)


sys.meta_path.append(_Finder())
