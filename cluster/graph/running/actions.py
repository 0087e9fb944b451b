"""Actions: a step as one function of the slots, with all that the plan knows settled beforehand.

An action skips its step if an input is dead, and frees the step's slots either way. The commonest
steps have forms of their own, since the general one costs as much as a small kernel.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from cluster.graph.running.control import DEAD, PLAIN, merge_index
from cluster.graph.running.plan import Step
from cluster.graph.running.refs import read

Action: TypeAlias = Callable[[list[Any]], None]
Run: TypeAlias = Callable[[list[Any]], Any]


def action_for(step: Step, run: Run) -> Action | None:
    """None for a step that jumps or calls a function, which only the executor can do."""
    if step.callees or step.kind in ("begin", "repeat"):
        return None
    if step.kind == "constant":
        return _constant(step) if len(step.guards) == 1 and step.done is None else _any(step, run)
    if step.guards or step.reads:
        return _any(step, run)
    form = len(step.inputs), len(step.outputs)
    if step.kind in ("merge", "switch"):
        if form != (2, 2) or step.done is not None:
            return _any(step, run)
        return _merge(step) if step.kind == "merge" else _switch(step, run)
    if form == (1, 1):
        return _forward(step) if run is PLAIN["forward"] else _unary(step, run)
    if len(step.inputs) > 1 and len(step.outputs) == 1 and step.done is None:
        return _binary(step, run) if form == (2, 1) else _variadic(step, run)
    return _any(step, run)


def store(slots: list[Any], places: tuple[int, ...], values: list[Any]) -> None:
    """Moves `values` into the slots, so that the list keeps none of them alive."""
    assert len(places) == len(values)
    for place in reversed(places):
        slots[place] = values.pop()


def _any(step: Step, run: Run) -> Action:
    inputs, outputs, frees = step.inputs, step.outputs, step.frees
    reads, done = step.reads, step.done
    is_merge = step.kind == "merge"
    needed = () if is_merge else inputs + step.guards

    def act(slots: list[Any]) -> None:
        for slot in needed:
            if slots[slot] is DEAD:
                break
        else:
            values = [slots[slot] for slot in inputs]
            if not is_merge or any(value is not DEAD for value in values):
                for place in reads:
                    values[place] = read(values[place])
                store(slots, outputs, run(values))
                if done is not None:
                    slots[done] = True
        for slot in frees:
            slots[slot] = DEAD

    return act


def _constant(step: Step) -> Action:
    [guard], [output], value, frees = step.guards, step.outputs, step.constant, step.frees

    def act(slots: list[Any]) -> None:
        if slots[guard] is not DEAD:
            slots[output] = value
        for slot in frees:
            slots[slot] = DEAD

    return act


def _forward(step: Step) -> Action:
    [source], [output], done, frees = step.inputs, step.outputs, step.done, step.frees

    def act(slots: list[Any]) -> None:
        if (x := slots[source]) is not DEAD:
            slots[output] = x
            if done is not None:
                slots[done] = True
        for slot in frees:
            slots[slot] = DEAD

    return act


def _unary(step: Step, run: Run) -> Action:
    [source], [output], done, frees = step.inputs, step.outputs, step.done, step.frees

    def act(slots: list[Any]) -> None:
        if (x := slots[source]) is not DEAD:
            [slots[output]] = run([x])
            if done is not None:
                slots[done] = True
        for slot in frees:
            slots[slot] = DEAD

    return act


def _binary(step: Step, run: Run) -> Action:
    (first, second), [output], frees = step.inputs, step.outputs, step.frees

    def act(slots: list[Any]) -> None:
        if (x := slots[first]) is not DEAD and (y := slots[second]) is not DEAD:
            [slots[output]] = run([x, y])
        for slot in frees:
            slots[slot] = DEAD

    return act


def _variadic(step: Step, run: Run) -> Action:
    take, [output], frees = itemgetter(*step.inputs), step.outputs, step.frees

    def act(slots: list[Any]) -> None:
        for value in (values := take(slots)):
            if value is DEAD:
                break
        else:
            [slots[output]] = run([*values])
        for slot in frees:
            slots[slot] = DEAD

    return act


def _switch(step: Step, run: Run) -> Action:
    (source, predicate), (otherwise, then), frees = step.inputs, step.outputs, step.frees

    def act(slots: list[Any]) -> None:
        if (x := slots[source]) is not DEAD and (test := slots[predicate]) is not DEAD:
            if type(test) is not np.ndarray or test.ndim:
                slots[otherwise], slots[then] = run([x, test])
            elif test:
                slots[otherwise], slots[then] = DEAD, x
            else:
                slots[otherwise], slots[then] = x, DEAD
        for slot in frees:
            slots[slot] = DEAD

    return act


def _merge(step: Step) -> Action:
    (first, second), (output, index), frees = step.inputs, step.outputs, step.frees
    zero, one = merge_index(0), merge_index(1)

    def act(slots: list[Any]) -> None:
        if (x := slots[first]) is not DEAD:
            slots[output], slots[index] = x, zero
        elif (x := slots[second]) is not DEAD:
            slots[output], slots[index] = x, one
        for slot in frees:
            slots[slot] = DEAD

    return act
