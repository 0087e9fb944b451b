"""`podslice show`."""

import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.cli.logs import RUN_HELP
from cluster.cli.reporting import say
from cluster.core import wording
from cluster.core.errors import InvalidArgumentError

if TYPE_CHECKING:
    from cluster.record.summary import Summary

_PAIRS_AT_ONCE = 500  # so few stay in the cache, and wake no garbage collector


def show(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help=RUN_HELP)],
    json: Annotated[
        bool, typer.Option("--json", help="Print JSON: an object, or for several runs a list.")
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page that needs no network.")
    ] = None,
) -> None:
    """Show a run's state, metrics, checkpoints, failures and goodput, or compare several."""
    from cluster.cli import show_text
    from cluster.record.reading import Record
    from cluster.record.summary import summarize

    if html is not None and (html.is_dir() or not html.parent.is_dir()):
        raise InvalidArgumentError(f"cannot write {html}: name a file in a folder that exists")
    summaries = [summarize(record) for record in [Record(run) for run in runs]]
    for each in (each for each in summaries if each.damaged_lines):
        lines = wording.count(each.damaged_lines, "damaged line")
        say(f"{each.record} is shown without {lines}", label="warning", color="yellow")
    if html is not None:
        from cluster.cli.report.page import page

        html.write_text(page(summaries), "utf-8")
        say(f"Wrote {html}")
    if json:
        _print_json(summaries)
    elif html is None:
        print(show_text.story(summaries[0]) if len(runs) == 1 else show_text.comparison(summaries))


def _print_json(summaries: list["Summary"]) -> None:
    import msgspec
    import numpy as np

    from cluster.record.events import printable
    from cluster.record.metric_lines import Series, as_json

    def pairs(series: Series) -> msgspec.Raw:
        values = series.values.tolist()
        for at in np.flatnonzero(~np.isfinite(series.values)):
            values[at] = as_json(values[at])
        rows = zip(series.steps.tolist(), values, strict=True)
        batches = iter(lambda: list(islice(rows, _PAIRS_AT_ONCE)), [])
        return msgspec.Raw(b"[%b]" % b",".join(msgspec.json.encode(each)[1:-1] for each in batches))

    objects = []
    for summary in summaries:
        fields = msgspec.structs.asdict(summary) | {"record": printable(summary.record)}
        del fields["spans"]
        objects.append(fields | {"metrics": {k: pairs(v) for k, v in summary.metrics.items()}})
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.encode(objects[0] if len(objects) == 1 else objects))
    sys.stdout.buffer.write(b"\n")
