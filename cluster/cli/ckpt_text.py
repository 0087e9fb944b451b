"""The reports of `podslice ckpt` as plain text. Each takes what --json would print."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from cluster.cli.reporting import printable
from cluster.core.wording import byte_size, count, some

Report: TypeAlias = Mapping[str, Any]

_MAX_PADDING = 100  # one very long name does not widen every row
_EXAMPLES = 3


def listing(report: Report) -> str:
    lines, tensors = [], report["tensors"]
    if report["path"]:
        size = byte_size(sum(tensor["bytes"] or 0 for tensor in tensors))
        lines.append(
            f"{report['path']}: {report['format']}, {count(len(tensors), 'tensor')}, {size}"
        )
    if tensors:
        lines += table([("NAME", "DTYPE", "SHAPE", "SIZE", "PIECES"), *map(_row, tensors)])
    lines += [f"unreadable: {each['problem']}" for each in report["unreadable"]]
    if others := report["other_checkpoints"]:
        heading = "Also in the directory:" if report["path"] else "None is marked as the latest:"
        lines += [heading, *(f"  {other}" for other in others)]
    return plain_text(lines)


def _row(tensor: Report) -> tuple[str, ...]:
    size = "-" if tensor["bytes"] is None else byte_size(tensor["bytes"])
    name = printable(tensor["name"])
    return name, tensor["dtype"], str(tensor["shape"]), size, f"{tensor['pieces']:,}"


def table(rows: list[tuple[str, ...]]) -> Iterator[str]:
    widths = [min(max(map(len, column)), _MAX_PADDING) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def verdict(report: Report) -> str:
    lines = [
        f"{kind}: {each['problem']}" for kind in ("damaged", "unchecked") for each in report[kind]
    ]
    lines += [f"damaged file: {file}" for file in report["damaged_files"]]
    total = count(report["tensors"], "tensor")
    if report["format"] is None:
        outcome = "damaged, and does not open"
    elif report["ok"]:
        outcome = f"{total}, " + ("every checksum passes" if report["checksums"] else "complete")
    else:
        outcome = " and ".join(
            f"{len({each['tensor'] for each in report[kind]}):,} of {total} {kind}"
            for kind in ("damaged", "unchecked")
            if report[kind]
        )
    lines.append(f"{report['path']}: {outcome}")
    if report["format"] == "safetensors":
        lines.append("safetensors has no checksums: a changed value cannot be detected.")
    return plain_text(lines)


def comparison(report: Report) -> str:
    lines = [f"A: {report['a']}", f"B: {report['b']}"]
    lines += [f"only in A: {name}" for name in report["only_in_a"]]
    lines += [f"only in B: {name}" for name in report["only_in_b"]]
    for each in report["mismatched"]:
        ours, theirs = (f"{each[side]['dtype']} {each[side]['shape']}" for side in "ab")
        lines.append(f"{each['name']}: {ours} in A, {theirs} in B")
    lines += map(_change, report["changed"])
    lines += [f"unreadable: {each['problem']}" for each in report["unreadable"]]
    identical = count(report["identical"], "tensor")
    if report["same"]:
        lines.append(f"The same, bit for bit: {identical}.")
    else:
        lines.append(f"{identical} identical, {len(lines) - 2:,} not.")
    return plain_text(lines)


def _change(change: Report) -> str:
    total = count(math.prod(change["shape"]), "element")
    line = f"{change['name']}: differs in {change['elements']:,} of {total}"
    if (largest := change["largest"]) is not None:
        shown = f"{largest:.6g}" if isinstance(largest, float) else largest
        line += f", largest difference {shown} at {list(change['largest_at'])}"
    return line + (f", {change['nans']:,} with a NaN" if change["nans"] else "")


def unsupported(reasons: Mapping[str, str]) -> str:
    heading = f"the target cannot hold {count(len(reasons), 'tensor')}:"
    return plain_text([heading, *(f"  {name}: {reason}" for name, reason in reasons.items())])


def conversion(report: Report) -> str:
    lines = []
    if names := report["unselected"]:
        lines.append(f"Left out {count(len(names), 'tensor')}: {some(names, _EXAMPLES)}")
    if renamed := report["renamed"]:
        example = f"{renamed[0]['from']!r} to {renamed[0]['to']!r}"
        lines.append(f"Renamed {count(len(renamed), 'tensor')}, such as {example}")
    casts = defaultdict(list)
    for each in report["cast"]:
        casts[each["from"], each["to"]].append(each["name"])
    for (old, new), names in casts.items():
        tensors = count(len(names), "tensor")
        lines.append(f"Cast {tensors} from {old} to {new}: {some(names, _EXAMPLES)}")
    kind = report["format"]
    if shards := report["shards"]:
        kind += f", {count(len(shards), 'file')}"
    lines.append(f"Wrote {count(report['tensors'], 'tensor')} to {report['target']} ({kind}).")
    return plain_text(lines)


def plain_text(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))
