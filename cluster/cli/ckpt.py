"""`podslice ckpt`: look into checkpoints, with no Ray, mesh or TensorFlow."""

import re
from contextlib import suppress
from dataclasses import asdict
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cluster.cli import ckpt_text
from cluster.cli.reporting import FAILED, printable, progress_bar, reporting_errors, say
from cluster.core import errors

if TYPE_CHECKING:
    from cluster.checkpoint.reader import Reader, TensorInfo
    from cluster.checkpoint.tools.converting import Conversion

# Paths are plain text, since a Path would turn s3://bucket into s3:/bucket.
_PATH_HELP = "A prefix, file, directory or URL. A directory means its latest checkpoint."
_TARGET_HELP = "NAME.safetensors, a folder with --max-shard-size, or else a bundle's prefix."
Checkpoint = Annotated[str, typer.Argument(metavar="PATH", help=_PATH_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]

ckpt = typer.Typer(
    name="ckpt",
    help="List, verify, compare and convert checkpoints.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@ckpt.command()
@reporting_errors
def ls(path: Checkpoint, json: Json = False) -> None:
    """List a checkpoint's tensors, and a directory's other checkpoints. Reads no tensor data."""
    from cluster import checkpoint
    from cluster.checkpoint.directory.state_file import read_state
    from cluster.checkpoint.reader import bytes_of
    from cluster.checkpoint.tools.listing import FAULTS, checkpoints_in, list_tensors
    from cluster.storage.files import storage_for
    from cluster.storage.paths import as_path

    path = as_path(path)
    beside = checkpoints_in(path) if storage_for(path).is_directory(path) else []
    report: dict[str, Any] = {"path": None, "format": None, "tensors": [], "unreadable": []}
    try:
        reader = checkpoint.open(path)
    except (*FAULTS, errors.InvalidArgumentError) as error:
        if not beside:
            raise
        has_no_latest = isinstance(error, errors.NotFoundError | errors.InvalidArgumentError)
        if not has_no_latest or read_state(path):
            error.add_note("\n  ".join(["The directory holds:", *map(printable, beside)]))
            raise
    else:
        listing = list_tensors(reader)
        report |= {"path": reader.path, "format": reader.format}
        for name, info in listing.tensors.items():
            sizes = {"bytes": bytes_of(info), "pieces": len(reader.pieces(name))}
            report["tensors"].append({"name": name, **_described(info), **sizes})
        for name, fault in listing.unreadable.items():
            report["unreadable"].append({"name": name, "problem": str(fault)})
    report["other_checkpoints"] = [other for other in beside if other != report["path"]]
    _finish(dumps(report) if json else ckpt_text.listing(report), failed=report["unreadable"])


@ckpt.command()
@reporting_errors
def verify(path: Checkpoint, json: Json = False) -> None:
    """Read all of a checkpoint, and list every damaged tensor and file."""
    from cluster.checkpoint.tools import verifying
    from cluster.checkpoint.tools.rereading import read_live

    def check(reader: "Reader") -> tuple[str, str | None, verifying.Verdict]:
        with progress_bar("verifying") as progress:
            return reader.path, reader.format, verifying.verify(reader, progress)

    try:
        path, kind, verdict = read_live([path], check, lambda found: found[2].damaged)
    except errors.DataLossError as error:
        kind, verdict = None, verifying.Verdict()
        verdict.add(None, error)
    report = {
        "path": path,
        "format": kind,
        "ok": not (verdict.damaged or verdict.unchecked),
        "checksums": kind and kind != "safetensors",
        **asdict(verdict),
        "damaged_files": sorted({fault.file for fault in verdict.damaged if fault.file}),
    }
    _finish(dumps(report) if json else ckpt_text.verdict(report), failed=not report["ok"])


@ckpt.command()
@reporting_errors
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help=_PATH_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help="Likewise, in any format.")],
    json: Json = False,
) -> None:
    """Compare two checkpoints bit for bit."""
    from cluster.checkpoint.tools.comparing import Comparison, compare
    from cluster.checkpoint.tools.rereading import read_live

    def check(first: "Reader", second: "Reader") -> tuple["Reader", "Reader", Comparison]:
        with progress_bar("comparing") as progress:
            return first, second, compare(first, second, progress)

    first, second, found = read_live([a, b], check, lambda result: result[2].unreadable)
    report = {
        "a": first.path,
        "b": second.path,
        "same": found.same,
        "identical": found.identical,
        "only_in_a": found.only_in_first,
        "only_in_b": found.only_in_second,
        "mismatched": [
            {"name": name, "a": _described(ours), "b": _described(theirs)}
            for name, (ours, theirs) in found.mismatched.items()
        ],
        "changed": [
            {
                "name": name,
                **_described(first.info(name)),
                **asdict(change),
                "largest": "Infinity" if change.largest == float("inf") else change.largest,
            }
            for name, change in found.changed.items()
        ],
        "unreadable": [{"name": name, "problem": why} for name, why in found.unreadable.items()],
    }
    _finish(dumps(report) if json else ckpt_text.comparison(report), failed=not found.same)


@ckpt.command()
@reporting_errors
def convert(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_PATH_HELP)],
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET_HELP)],
    select: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Take only these tensors. A * is any text."),
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave these tensors out.")
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN=NAME", help="Rename tensors, as in 'params/*=model/*'."),
    ] = None,
    replace: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Then replace a text in every name, as in '/=.'."),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="[PATTERN=]DTYPE", help="Cast all floats, or those that match."),
    ] = None,
    max_shard_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Write a Hugging Face folder, in files of up to 5GB, say."
        ),
    ] = None,
    skip_unsupported: Annotated[
        bool, typer.Option("--skip-unsupported", help="Leave out what the target cannot hold.")
    ] = False,
    json: Json = False,
) -> None:
    """Copy a checkpoint into a bundle or safetensors. The options with patterns can be repeated."""
    from cluster.checkpoint.tools.converting import plan_conversion
    from cluster.checkpoint.tools.rereading import read_live
    from cluster.checkpoint.tools.selecting import Edits
    from cluster.core.dtypes import name_of

    casts = [each.rpartition("=") for each in dtype or ()]
    edits = Edits(
        tuple(select or ()),
        tuple(exclude or ()),
        tuple(_rule("--rename", each) for each in rename or ()),
        tuple(_rule("--replace", each) for each in replace or ()),
        tuple((pattern if equals else "*", name) for pattern, equals, name in casts),
    )
    shard_bytes = None if max_shard_size is None else _size(max_shard_size)

    def run(reader: "Reader") -> tuple["Conversion", list[str]]:
        plan = plan_conversion(reader, target, edits, shard_bytes)
        return plan, _convert(plan, skip_unsupported)

    plan, shards = read_live([source], run, lambda _: False)
    copies = [(each.source.name, name, each.info.dtype) for name, each in plan.tensors.items()]
    dtypes = [(old, name_of(plan.source.info(old).dtype), name_of(to)) for old, _, to in copies]
    report = {
        "source": plan.source.path,
        "target": plan.target,
        "format": plan.format,
        "tensors": len(plan.tensors),
        "shards": shards,
        "unselected": plan.unselected,
        "renamed": [{"from": old, "to": new} for old, new, _ in copies if old != new],
        "cast": [{"name": name, "from": old, "to": new} for name, old, new in dtypes if old != new],
        "skipped": [{"name": name, "problem": why} for name, why in plan.unsupported.items()],
    }
    _finish(dumps(report) if json else ckpt_text.conversion(report), failed=False)


def _rule(option: str, text: str) -> tuple[str, str]:
    old, *new = (part.replace("\\=", "=") for part in re.split(r"(?<!\\)=", text))
    if len(new) != 1:
        raise errors.InvalidArgumentError(
            f"{option} takes OLD=NEW, not {text!r}: give one =, and write \\= for any in a name"
        )
    return old, new[0]


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    with suppress(ValueError):
        if 0 < (size := int(TypeAdapter(ByteSize).validate_python(text))) < 2**63:
            return size
    raise errors.InvalidArgumentError(
        f"--max-shard-size is a size such as 5GB, 512MiB or 1000000, not {text!r}"
    )


def _convert(plan: "Conversion", skip_unsupported: bool) -> list[str]:
    if plan.unsupported:
        named = ckpt_text.unsupported(plan.unsupported)
        if not plan.tensors:
            raise errors.InvalidArgumentError(f"{named}\nThat is all of them. Nothing was written.")
        if not skip_unsupported:
            raise errors.InvalidArgumentError(
                f"{named}\nNothing was written. Add --skip-unsupported to convert the rest."
            )
        say(f"{named}\nThe rest are converted.", label="warning", color="yellow")
    with progress_bar("converting") as progress:
        return plan.run(progress)


def _described(info: "TensorInfo") -> dict[str, Any]:
    from cluster.core.dtypes import name_of

    return {"dtype": name_of(info.dtype), "shape": list(info.shape)}


def _finish(output: str, *, failed: object) -> None:
    print(output)
    if failed:
        raise typer.Exit(FAILED)
