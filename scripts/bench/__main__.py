"""Time podslice beside its peers, in interleaved rounds, and print the ratios and a chart."""

import argparse
import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from bench import chart, report
from bench.growth import STUDIES
from bench.process import ContenderError
from bench.rounds import measure
from bench.suites import SUITES


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench/run", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"suites (default: all): {', '.join(SUITES)}; or studies: {', '.join(STUDIES)}",
    )
    parser.add_argument(
        "--rounds", type=int, help="timed rounds (default: 5, or 15 in close races)"
    )
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="leave the others out")
    parser.add_argument(
        "--directory", type=Path, default=Path(), help="a folder on the disk to time (default: .)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw a .svg or .png here")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in SUITES | STUDIES]:
        parser.error(f"there is no {unknown[0]!r}: choose from {', '.join(SUITES | STUDIES)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if options.chart and options.chart.suffix not in (".svg", ".png"):
        parser.error("--chart must end in .svg or .png")
    for folder in [options.directory, *(f.parent for f in (options.json, options.chart) if f)]:
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder: make it first")
    names = options.names or SUITES
    options.suites = [pkgutil.resolve_name(SUITES[name]) for name in names if name in SUITES]
    options.studies = [pkgutil.resolve_name(STUDIES[name]) for name in names if name in STUDIES]
    known = sorted({name for suite in options.suites for name in suite.contenders})
    if unknown := [name for name in options.only or () if name not in known]:
        parser.error(f"{unknown[0]!r} is in none of these suites, which have {known}")
    return options


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Not in the system's temporary folder, which is often in memory, where an fsync is free."""
    with tempfile.TemporaryDirectory(prefix="podslice-bench-", dir=parent) as folder:
        yield Path(folder).resolve()


def main() -> None:
    options, results, failures = parse(), [], []
    for suite in options.suites:
        try:
            with scratch(options.directory) as folder:
                results += measure(suite, options.only, folder, options.rounds or suite.rounds)
        except ContenderError as error:  # the other suites' figures are still worth having
            failures.append(f"scripts/bench/run: {error}")
    if results:
        print(report.markdown(results), end="\n\n")
    if options.json:
        options.json.write_text(report.as_json(results))
    if verdicts := [verdict for result in results for verdict in result.verdicts()]:
        print(chart.text(verdicts), end="\n\n", flush=True)
        if options.chart:
            chart.draw(verdicts, options.chart)
    for study in options.studies:
        with scratch(options.directory) as folder, redirect_stdout(sys.stderr):
            figures = study(folder)
        print(figures, end="\n\n", flush=True)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
