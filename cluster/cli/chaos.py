"""`podslice chaos`."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from cluster.cli.launch_file import File, Overrides, load_runnable, refuse_shadowing
from cluster.cli.reporting import FAILED, printable, say, show_progress
from cluster.cli.run import Address, unwinding_on_sigterm
from cluster.core import wording
from cluster.core.errors import FailedPreconditionError, InvalidArgumentError

if TYPE_CHECKING:
    from cluster.runtime.fault_injection import PlannedFault

_MOST_FAULTS, _MOST_NAMED = 10_000, 20
_HEARTBEAT_SECONDS = 2  # so that a freeze is soon over
_CURE = (
    "The checkpoint lacks something that the steps depend on, such as a random state, an "
    "optimizer's or a place in the data. Save it with the rest, or derive it from the step. If two "
    "undisturbed runs differ too, seed the program."
)


class _Run(NamedTuple):
    directory: Path
    hosts: int
    steps: list[int]
    struck: "list[PlannedFault]"
    summary: str


def chaos(
    file: File,
    overrides: Overrides = None,
    faults: Annotated[int, typer.Option(min=1, max=_MOST_FAULTS, help="How many to cause.")] = 3,
    seed: Annotated[int, typer.Option(help="Chooses their steps and hosts.")] = 0,
    scratch: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A folder for both runs' checkpoints."),
    ] = None,
    address: Address = None,
) -> None:
    """Test that a program survives kills, freezes and preemptions, with the same result."""
    config = load_runnable(file, overrides or [], runs_here=False)
    if config.checkpoints is None:
        raise InvalidArgumentError(
            f"{file} keeps no checkpoints, so every fault would start it from the beginning: add "
            "`checkpoints: {directory: runs/NAME}`, and save with worker.checkpoints"
        )
    refuse_shadowing(Path.cwd())
    show_progress()
    keys = [*(overrides or []), f"restarts={config.restarts + faults}"]
    root, is_kept = Path(tempfile.mkdtemp(prefix="podslice-chaos-", dir=scratch)).absolute(), False
    try:
        with unwinding_on_sigterm():
            from cluster.job.chaos import plan
            from cluster.job.connection import connect

            with connect(address):
                say("Run 1 of 2, undisturbed.")
                calm = _run(file, keys, root / "undisturbed", ())
                if len(calm.steps) < 2:
                    raise FailedPreconditionError(
                        f"the program saved {wording.count(len(calm.steps), 'step')} with "
                        "worker.checkpoints, and a fault must come between two: run more steps, "
                        "or save more often"
                    )
                say(f"Run 2 of 2, with {wording.count(faults, 'fault')}.")
                keys.append(f"heartbeat_timeout={_HEARTBEAT_SECONDS}")
                planned = plan(calm.steps, calm.hosts, faults, seed)
                rough = _run(file, keys, root / "disturbed", planned)
        is_same, verdict = _compare(calm.directory, rough.directory)
        is_kept = not is_same
    finally:
        if not is_kept:
            shutil.rmtree(root, ignore_errors=True)
    lines = [f"undisturbed: {calm.summary}", f"disturbed:   {rough.summary}"]
    lines += [f"  {b.kind} of host {b.host}, after step {b.step}" for b in rough.struck]
    lines += [*verdict, *([f"Both runs are kept in {root}"] if is_kept else [])]
    print("\n".join(map(printable, lines)))
    if not is_same:
        raise typer.Exit(FAILED)


def _run(file: Path, keys: list[str], directory: Path, planned: "Sequence[PlannedFault]") -> _Run:
    from cluster.job.chaos import Trial
    from cluster.job.job import launch, paths_of
    from cluster.job.telemetry import Telemetry
    from cluster.record.goodput import goodput

    quoted = json.dumps(str(directory).replace("${", "$${"), ensure_ascii=False)
    config = load_runnable(file, [*keys, f"checkpoints.directory={quoted}", "output=null"])
    paths, trial = paths_of(config), Trial(planned)
    telemetry = Telemetry(config, paths)
    telemetry.note_program()
    telemetry.events.listen(trial)
    with launch(config, paths, telemetry, None, False) as job:
        steps, hosts = trial.run(job), job.config.host_count
    seconds = telemetry.ledger.seconds()
    summary = f"{wording.duration(sum(seconds.values()))}, goodput {goodput(seconds):.0%}"
    return _Run(directory, hosts, steps, trial.struck, summary)


def _compare(calm: Path, rough: Path) -> tuple[bool, list[str]]:
    from cluster import checkpoint
    from cluster.checkpoint.tools.comparing import compare

    first, second = checkpoint.open(calm), checkpoint.open(rough)
    name, other, found = Path(first.path).name, Path(second.path).name, compare(first, second)
    if found.same and name == other:
        tensors = wording.count(found.identical, "tensor")
        return True, [f"Passed: both end in the same {name}, bit for bit ({tensors})."]
    lone = [*found.only_in_first, *found.only_in_second]
    notes = {
        **{
            each: f"{change.elements:,} differ"
            + ("" if change.largest is None else f", by up to {change.largest:.3g}")
            for each, change in found.changed.items()
        },
        **dict.fromkeys(found.mismatched, "another shape or dtype"),
        **dict.fromkeys(lone, "in only one of them"),
        **found.unreadable,
    }
    named = [f"  {each}: {note}" for each, note in notes.items()]
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = [f"  and {len(named) - _MOST_NAMED:,} more"]
    if name != other:
        cure = "The program must train up to a fixed step, wherever it resumes."
        return False, [
            f"FAILED: one run ends in {name}, and the disturbed in {other}.",
            *named,
            cure,
        ]
    return False, [f"FAILED: the faults have changed {name}:", *named, _CURE]
