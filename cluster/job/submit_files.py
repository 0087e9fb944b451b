"""The code that goes to a cluster: podslice's own packages, and a launch file's folder."""

import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from cluster.core import ray_internals
from cluster.core.errors import ResourceExhaustedError

MOST_FILES = 100_000
CHECKPOINT_FILES = ("ckpt-*.index", "ckpt-*.data-*")
_PACKAGES = Path(__file__).parents[2]
_MIB = 2**20


def stage_podslice(staging: Path) -> list[str]:
    """Copy podslice's packages into `staging`, and return them as Ray's `py_modules`."""
    no_bytecode = shutil.ignore_patterns("__pycache__")
    return [
        str(shutil.copytree(_PACKAGES / name, staging / name, ignore=no_bytecode))
        for name in ("cluster", "actors")
    ]


def list_files(folder: Path, excludes: Iterable[str], most_bytes: int) -> dict[Path, int]:
    """The size of each file that Ray would ship from `folder`, by relative path."""
    sizes: dict[Path, int] = {}
    total = 0

    def add(path: Path) -> None:
        nonlocal total
        if not path.is_file():
            return
        sizes[path.relative_to(folder)] = size = path.stat().st_size
        total += size
        if total > most_bytes or len(sizes) > MOST_FILES:
            largest = max(sizes, key=sizes.__getitem__)
            raise ResourceExhaustedError(
                f"{folder} is too large to ship: the limits are {most_bytes // _MIB} MiB and "
                f"{MOST_FILES:,} files, and {largest} alone has {sizes[largest] / _MIB:.0f} MiB. "
                "List what the job does not need in a .rayignore file there."
            )

    ray_internals.visit_shipped(folder, list(excludes), add)
    return sizes


def exact_pattern(relative: Path) -> str:
    """The ignore pattern that matches this path and nothing else."""
    return "/" + re.sub(r"([\\*?\[\] ])", r"\\\1", relative.as_posix())


def pack(folder: Path, files: Mapping[Path, int], staging: Path) -> str:
    """Zip `files` for Ray's `working_dir`. The same files give the same bytes, which Ray keeps.

    Given the folder itself, Ray would apply its excludes to podslice's packages too.
    """
    archive = staging / "working_dir.zip"
    with zipfile.ZipFile(archive, "w") as packed:
        for name in sorted(files):
            entry = zipfile.ZipInfo(name.as_posix())
            entry.external_attr = ((folder / name).stat().st_mode & 0xFFFF) << 16
            with open(folder / name, "rb") as source, packed.open(entry, "w") as target:
                shutil.copyfileobj(source, target)
    return str(archive)
