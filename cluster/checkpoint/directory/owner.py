"""`podslice.owner.json`: the program and args that wrote a directory's checkpoints."""

import hashlib
import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from cluster.core.credentials import without_credentials
from cluster.core.errors import DataLossError, FailedPreconditionError
from cluster.storage.files import read_file, replace_file, storage_for

OWNER_FILE = "podslice.owner.json"
_MAX_BYTES = 64 << 20
_MOST_SHOWN = 10
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in a repr, where it differs from run to run
_UNSET = object()

Key = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Owner:
    """A run's identity. `may_change` has dotted keys of `args`, or `program`, and is not stored."""

    program: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    may_change: tuple[str, ...] = field(default=(), compare=False)

    @classmethod
    def of(
        cls, program: str | None, folder: str, args: Mapping[str, Any], may_change: tuple[str, ...]
    ) -> "Owner":
        """From a launch file in `folder`."""
        if program is not None:
            source, _, function = (part.strip() for part in program.rpartition(":"))
            if source.endswith(".py"):
                source = os.path.normpath(source).removeprefix(os.path.join(folder, ""))
            program = f"{source}:{function}"
        return cls(program, _as_json(args), may_change)

    def check_reader(self, directory: str, stored: "Owner") -> None:
        """Another program may read, as an evaluation does. This one must not go on with new args.

        A program that has only moved, or is spelled another way, still counts as this one.
        """
        is_same = _function_of(self.program) == _function_of(stored.program)
        if is_same or "program" in self.may_change:
            self._check_args(directory, stored)

    def check_writer(self, directory: str, stored: "Owner") -> None:
        if self.program != stored.program and "program" not in self.may_change:
            raise FailedPreconditionError(
                f"{directory} was written by {stored.program or 'a job with no `program`'}, so "
                f"{self.program or 'a job with no `program`'} may restore from it but not save "
                "there. For a new run, use another checkpoints.directory. To go on with that run, "
                "add `program` to checkpoints.may_change"
            )
        self._check_args(directory, stored)

    def _check_args(self, directory: str, stored: "Owner") -> None:
        changes = {
            name: (there, here)
            for key, there, here in _differences(stored.args, self.args)
            if not self._allows(name := ".".join(key))
        }
        if not changes:
            return
        names = list(changes)[:_MOST_SHOWN]
        lines = [
            f"  args.{n}: {_show(changes[n][0])} there, {_show(changes[n][1])} here" for n in names
        ]
        if len(changes) > len(names):
            lines.append(f"  and {len(changes) - len(names):,} more")
        allowed = ", ".join([*self.may_change, *names])
        raise FailedPreconditionError(
            f"{directory} holds the checkpoints of a run with other args:\n"
            + "\n".join(lines)
            + "\nFor a new run, give it a directory of its own, as in "
            f"`directory: runs/${{name}}-${{args.{names[0]}}}` under `checkpoints`.\n"
            f"To go on with that run, allow the change there: `may_change: [{allowed}]`."
        )

    def _allows(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{allowed}.") for allowed in self.may_change)


def read_owner(directory: str) -> Owner | None:
    path = os.path.join(directory, OWNER_FILE)
    if not storage_for(path).is_file(path):
        return None
    try:
        stored = json.loads(read_file(path, _MAX_BYTES))
    except (ValueError, RecursionError):
        stored = None
    match stored:
        case {"program": str() | None as program, "args": dict(args)}:
            return Owner(program, args)
    raise DataLossError(
        f"{path} is damaged, so it is not known which run wrote these checkpoints: "
        "delete that file if they are this run's"
    )


def write_owner(directory: str, owner: Owner) -> None:
    """A job with neither program nor args has no identity, so any later one may adopt its work."""
    path = os.path.join(directory, OWNER_FILE)
    if owner == Owner():
        storage_for(path).discard(path)
    else:
        stored = {"program": owner.program, "args": owner.args}
        replace_file(path, json.dumps(stored, indent=2).encode() + b"\n")


def _function_of(program: str | None) -> tuple[str, str]:
    """The module's own name and the function's: the same for `src/train.py` and `src.train`."""
    source, _, function = (program or "").rpartition(":")
    if source.endswith(".py"):
        return posixpath.basename(source).removesuffix(".py"), function
    return source.rpartition(".")[2], function


def _as_json(value: Any) -> Any:
    """A launch file's values as they are. Any other object in a dict's args, by its description."""
    if isinstance(value, float) and value - value:  # JSON has no NaN or infinity
        return str(value)
    if type(value) is str:  # a password must not be stored, and a new one makes no new run
        return without_credentials(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, Set):
        return sorted(map(_as_json, value), key=str)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "tobytes") and hasattr(value, "dtype") and not isinstance(value, type):
        if value.size <= _MOST_SHOWN or value.dtype.hasobject:
            return _as_json(value.tolist())
        return f"{value.dtype}{list(value.shape)} {hashlib.sha256(value.tobytes()).hexdigest()}"
    return _ADDRESS.sub("", repr(value))


def _differences(there: Any, here: Any, key: Key = ()) -> Iterator[tuple[Key, Any, Any]]:
    if isinstance(there, dict) and here is _UNSET and there:
        here = {}
    elif isinstance(here, dict) and there is _UNSET and here:
        there = {}
    elif isinstance(there, list) and isinstance(here, list) and len(there) == len(here):
        there, here = ({str(i): item for i, item in enumerate(each)} for each in (there, here))
    if isinstance(there, dict) and isinstance(here, dict):
        for name in there | here:
            yield from _differences(there.get(name, _UNSET), here.get(name, _UNSET), (*key, name))
    elif there != here:
        yield key, there, here


def _show(value: Any) -> str:
    text = "not given" if value is _UNSET else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:97]}..."
