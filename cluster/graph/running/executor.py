"""Carries out plans. Calls go on a stack of its own, so Python's does not limit their depth."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from cluster.core.errors import Error, InvalidArgumentError, ResourceExhaustedError
from cluster.graph.running.actions import Action, Run, action_for, store
from cluster.graph.running.clashes import sharing_note
from cluster.graph.running.control import DEAD, Calling
from cluster.graph.running.plan import Plan, Step
from cluster.graph.running.refs import read

MAX_CALL_DEPTH = 100_000


@dataclass(slots=True, eq=False)
class Program:
    """A plan, with the function that carries out each step. Runs share it.

    The first run makes `actions`, one for each of `steps`, which may not change after that.
    """

    plan: Plan
    steps: list[tuple[Step, Run]] = field(default_factory=list)
    slots: list[Any] = field(init=False)
    actions: list[Action | None] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.slots = [self.plan.constants.get(slot, DEAD) for slot in range(self.plan.size)]


def execute(program: Program, arguments: list[Any]) -> list[Any]:
    """Empties `arguments`, so that each is freed after its last use."""
    stack: list[Calling] = []
    while True:
        if len(stack) >= MAX_CALL_DEPTH:
            raise ResourceExhaustedError(
                f"calls nest more than {MAX_CALL_DEPTH:,} deep: "
                f"{program.plan.body} may call itself without end"
            )
        slots = program.slots.copy()
        store(slots, program.plan.arguments, arguments)
        stack.append(_run(program, slots))
        results: Any = None
        while True:
            try:
                program, arguments = stack[-1].send(results)
                break
            except StopIteration as finished:
                stack.pop()
                results = finished.value
                if not stack:
                    return list(results)


def _run(program: Program, slots: list[Any]) -> Calling:
    if (actions := program.actions) is None:
        actions = program.actions = [action_for(step, run) for step, run in program.steps]
    position, end = 0, len(actions)
    try:
        while position < end:
            action = actions[position]
            position += 1
            if action is not None:
                action(slots)
                continue
            step, run = program.steps[position - 1]
            if step.callees:
                yield from _call(step, run, slots)
            elif step.kind == "begin":
                if all(slots[slot] is DEAD for slot in step.inputs):
                    position = step.jump
            elif _repeats(step, slots):
                position = step.jump
                continue
            for slot in step.frees:
                slots[slot] = DEAD
    except Exception as error:
        _blame(program, program.steps[position - 1][0], slots, error)
    return _results(program, slots)


def _call(step: Step, run: Run, slots: list[Any]) -> Calling:
    for slot in step.inputs + step.guards:
        if slots[slot] is DEAD:
            return []
    values = [slots[slot] for slot in step.inputs]
    for place in step.reads:
        values[place] = read(values[place])
    for slot in step.frees:  # the function holds them for as long as it needs them
        slots[slot] = DEAD
    store(slots, step.outputs, (yield from run(values)))
    if step.done is not None:
        slots[step.done] = True
    return []


def _repeats(step: Step, slots: list[Any]) -> bool:
    """Hands a loop's values to its next iteration, if any is live."""
    for slot in step.inputs:
        if slots[slot] is not DEAD:
            break
    else:
        return False
    for source, target in zip(step.inputs, step.outputs, strict=True):
        slots[target], slots[source] = slots[source], DEAD
    return True


def _results(program: Program, slots: list[Any]) -> list[Any]:
    body, results = program.plan.body, []
    for slot, port in zip(program.plan.results, body.results, strict=True):
        if slots[slot] is DEAD:
            raise InvalidArgumentError(
                f"'{port}' in {body} has no value: it lies in a branch that was not taken"
            )
        try:
            results.append(read(slots[slot]))
        except Error as error:
            node = body.nodes[port.node]
            note = sharing_note(program.plan.module, node, [slots[slot]])
            raise type(error)(f"{node} in {body}: {error}{note}") from None
    slots.clear()
    return results


def _blame(program: Program, step: Step, slots: list[Any], error: Exception) -> NoReturn:
    where = f"{step.node} in {program.plan.body}"
    if type(error).__module__ == Error.__module__:
        note = sharing_note(program.plan.module, step.node, [slots[slot] for slot in step.inputs])
        raise type(error)(f"{where}: {error}{note}") from error
    error.add_note(f"while running {where}")  # a user's own, which may take other arguments
    raise error
