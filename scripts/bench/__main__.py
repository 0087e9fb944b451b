"""Time a sharded save and restore of GPT-2 by podslice and its peers, in interleaved rounds."""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from bench import report
from bench.contenders import CONTENDERS
from bench.process import ContenderError, ContenderProcess
from bench.rows import ROWS
from bench.workload import Cut, Digests, Workload, gpt2

WARM_UPS = 1


def measure(workload: Workload, names: list[str], folder: Path, rounds: int) -> report.Samples:
    expected: dict[Cut, Digests] = {
        "rows": workload.expected("rows"),
        "columns": workload.expected("columns"),
    }
    samples: report.Samples = {}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(closing(ContenderProcess(name, workload, folder / name, expected)))
            for name in names
        ]
        for process in processes:
            process.wait_until_ready()
        for turn in range(WARM_UPS + rounds):
            label = "warm-up" if turn < WARM_UPS else f"round {turn - WARM_UPS + 1} of {rounds}"
            for row in ROWS:
                for process in processes:
                    if (seconds := process.time(row)) is not None:
                        samples.setdefault(row, {}).setdefault(process.name, []).append(seconds)
                        print(f"{label}: {row}: {process.name} {seconds:.3f} s", file=sys.stderr)
            processes.append(processes.pop(0))  # nobody always goes first
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench/run", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds (default: 7)")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--directory", type=Path, default=Path(), help="a folder on the disk to time (default: .)"
    )
    parser.add_argument("--json", action="store_true", help="print every sample as JSON")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not options.directory.is_dir():
        parser.error(f"{options.directory} is not a folder: make it first")
    names = [name for name in CONTENDERS if name in options.only]
    # Not the system's temporary folder, which is often in memory, where an fsync is free.
    with tempfile.TemporaryDirectory(prefix="podslice-bench-", dir=options.directory) as scratch:
        folder = Path(scratch).resolve()
        workload = gpt2(folder)
        try:
            samples = measure(workload, names, folder, options.rounds)
        except ContenderError as error:
            sys.exit(f"{parser.prog}: {error}")
    summary = report.summarize(workload, samples, WARM_UPS, options.rounds)
    print(json.dumps(summary, indent=2) if options.json else report.markdown(summary))


if __name__ == "__main__":
    main()
