"""Runs a suite: one contender at a time, in an order that rotates."""

import sys
from collections.abc import Collection
from contextlib import ExitStack, closing
from pathlib import Path

from bench.process import ContenderProcess
from bench.results import Result, duration
from bench.suite import Suite


def measure(suite: Suite, only: Collection[str] | None, folder: Path, rounds: int) -> list[Result]:
    """Round 0 is the warm-up, and is kept apart."""
    results = [Result(row) for row in suite.rows]
    chosen = {name: each for name, each in suite.contenders.items() if not only or name in only}
    if not chosen:
        return []
    inputs = suite.prepare(folder)
    with ExitStack() as stack:
        stack.enter_context(suite.around(folder))
        processes = [
            stack.enter_context(closing(ContenderProcess(name, each, inputs, folder / str(number))))
            for number, (name, each) in enumerate(chosen.items())
        ]
        for process in processes:
            process.wait_until_ready()
        for turn in range(rounds + 1):
            label = f"round {turn} of {rounds}" if turn else "warm-up"
            for result in results:
                for process in processes:
                    with ExitStack() as quiet:
                        for other in set(processes) - {process} if suite.alone else ():
                            quiet.enter_context(other.suspended())
                        seconds = process.time(result.row)
                    if seconds is not None:
                        result.add(process.name, seconds)
                        line = f"{label}: {result.row.title}: {process.name} {duration(seconds)}"
                        print(line, file=sys.stderr)
            processes.append(processes.pop(0))  # nobody always goes first
    return [result for result in results if result.samples]
