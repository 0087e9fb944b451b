"""Carries out plans. Calls go on a stack of its own, so Python's does not limit their depth."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from cluster.core.errors import Error, InvalidArgumentError, ResourceExhaustedError
from cluster.graph.running.control import DEAD, Calling
from cluster.graph.running.plan import Plan, Step
from cluster.graph.running.refs import read

MAX_CALL_DEPTH = 100_000


@dataclass(slots=True, eq=False)
class Program:
    """A plan, with the function that carries out each step. Runs share it and never change it."""

    plan: Plan
    steps: list[tuple[Step, Callable[[list[Any]], Any]]] = field(default_factory=list)
    slots: list[Any] = field(init=False)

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
        _store(slots, program.plan.arguments, arguments)
        stack.append((_with_flow if program.plan.has_v1_flow else _straight)(program, slots))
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


def _store(slots: list[Any], places: tuple[int, ...], values: list[Any]) -> None:
    for place, value in zip(places, values, strict=True):
        slots[place] = value
    values.clear()


def _straight(program: Program, slots: list[Any]) -> Calling:
    for step, run in program.steps:
        try:
            values = [slots[slot] for slot in step.inputs]
            for place in step.reads:
                values[place] = read(values[place])
            if step.callees:
                for slot in step.frees:  # the function holds them for as long as it needs them
                    slots[slot] = DEAD
                values = yield from run(values)
            else:
                values = run(values)
        except Exception as error:
            _blame(program, step, error)
        if len(values) == 1:
            slots[step.outputs[0]] = values.pop()
        else:
            _store(slots, step.outputs, values)
        for slot in step.frees:
            slots[slot] = DEAD
    return _results(program, slots)


def _with_flow(program: Program, slots: list[Any]) -> Calling:
    steps, position = program.steps, 0
    while position < len(steps):
        step, run = steps[position]
        position += 1
        values = [slots[slot] for slot in step.inputs]
        dead = 0
        for slot in step.inputs + step.guards:
            if slots[slot] is DEAD:
                dead += 1
        if step.kind == "repeat":
            if dead < len(values):
                for slot in step.inputs:
                    slots[slot] = DEAD
                _store(slots, step.outputs, values)
                position = step.jump
                continue
        elif step.kind == "begin":
            if dead == len(values):
                position = step.jump
        elif not dead or (step.kind == "merge" and dead < len(values)):
            try:
                for place in step.reads:
                    values[place] = read(values[place])
                values = (yield from run(values)) if step.callees else run(values)
            except Exception as error:
                _blame(program, step, error)
            if len(values) == 1:
                slots[step.outputs[0]] = values.pop()
            else:
                _store(slots, step.outputs, values)
            if step.done is not None:
                slots[step.done] = True
        for slot in step.frees:
            slots[slot] = DEAD
    return _results(program, slots)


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
            raise type(error)(f"{body.nodes[port.node]} in {body}: {error}") from None
    slots.clear()
    return results


def _blame(program: Program, step: Step, error: Exception) -> NoReturn:
    where = f"{step.node} in {program.plan.body}"
    if type(error).__module__ == Error.__module__:
        raise type(error)(f"{where}: {error}") from error
    error.add_note(f"while running {where}")  # a user's own, which may take other arguments
    raise error
