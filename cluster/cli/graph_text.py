"""The reports of `podslice graph` as plain text."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from cluster.cli.ckpt_text import Report, plain_text, table
from cluster.cli.reporting import printable
from cluster.core.wording import count, some

if TYPE_CHECKING:
    from cluster.core.dtypes import Array


def overview(report: Report) -> str:
    lines = [f"{report['path']}: {_size(report)}"]
    if report["tags"]:
        lines.append(f"Tags: {', '.join(report['tags'])}")
    if report["checkpoint"]:
        lines.append(f"Variables: {report['checkpoint']}")
    if report["assets"]:
        lines.append(f"Assets: {some(report['assets'])}")
    if report["init_ops"]:
        lines.append(f"Init ops: {some(report['init_ops'])}")
    if report["custom_ops"]:
        lines.append(f"Custom ops: {some(report['custom_ops'])}")
    for name, signature in report["signatures"].items():
        lines += ["", f"Signature {name}"]
        lines += _indented(
            (side[:-1], key, each["dtype"], _shape(each["shape"]), each["name"])
            for side, tensors in signature.items()
            for key, each in tensors.items()
        )
    if not report["signatures"]:
        lines += ["", "No signatures."]
        lines += _indented(
            ("placeholder", name, each["dtype"], _shape(each["shape"]))
            for name, each in report["placeholders"].items()
        )
        lines.append(f"  Nothing reads {some(report['ends'], 10)}." if report["ends"] else "")
    lines += ["", "Ops", *_indented((op, f"{n:,}") for op, n in report["ops"].items()), ""]
    if missing := report["missing_kernels"]:
        blocked = report["fallback_obstacles"]
        if rows := [(op, some(missing[op], 3)) for op in missing if op not in blocked]:
            lines += ["No kernel, so these need `graph run --fallback tf`", *_indented(rows)]
        if blocked:
            lines.append("No kernel, and the fallback cannot run these")
            lines += _indented((op, some(missing[op], 3), why) for op, why in blocked.items())
    else:
        lines.append("Every op has a kernel.")
    return plain_text(lines)


def changes(report: Report) -> str:
    before, after = report["before"]["ops"], report["after"]["ops"]
    lines = [
        f"Wrote {report['target']}.",
        f"Before: {_size(report['before'])}",
        f"After:  {_size(report['after'])}",
    ]
    rows = [
        (op, f"{before.get(op, 0):,}", f"{after.get(op, 0):,}")
        for op in sorted({*before, *after})
        if before.get(op) != after.get(op)
    ]
    lines += _indented([("OP", "BEFORE", "AFTER"), *rows]) if rows else ["No op's count changed."]
    if named := report["new_shared_names"]:
        lines.append(f"Gave {count(len(named), 'resource')} a shared name: {some(named)}")
    return plain_text(lines)


def results(arrays: Mapping[str, "Array"], file: str | None) -> str:
    from cluster.core.dtypes import name_of

    lines = []
    for name, array in arrays.items():
        lines.append(f"{name}: {name_of(array.dtype)} {list(array.shape)}")
        if file is None:
            lines += str(array).splitlines()
    if file is not None:
        lines.append(f"Wrote {count(len(arrays), 'array')} to {file}.")
    return plain_text(lines or ["Done. The fetched nodes have no values."])


def _size(census: Report) -> str:
    return f"{count(census['nodes'], 'node')}, {count(census['functions'], 'function')}"


def _shape(shape: list[int] | None) -> str:
    return "any shape" if shape is None else str(shape).replace("-1", "?")


def _indented(rows: Iterable[tuple[str, ...]]) -> list[str]:
    return [f"  {line}" for line in table([tuple(map(printable, row)) for row in rows])]
