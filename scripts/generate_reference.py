"""Write the reference pages of the Python API and the commands, from docstrings and help texts.

Run it as `.venv/bin/python scripts/generate_reference.py`. A test fails if the pages are stale.
"""

import inspect
from functools import cached_property
from pathlib import Path

import typer

import cluster
from cluster import checkpoint, graph
from cluster.cli.app import app

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by scripts/generate_reference.py. -->\n"
API = {
    "Jobs": (cluster, ["start", "Job", "Worker"]),
    "Checkpoints": (
        checkpoint,
        ["Checkpointer", "SaveHandle", "Json", "PerHost", "save", "restore", "export"],
    ),
    "Checkpoint files": (checkpoint, ["open", "write", "merge"]),
    "Graphs": (graph, ["load", "save", "upgrade", "optimize", "to_jax", "Session"]),
}
MADE_FOR_YOU = {"Job", "Worker", "SaveHandle"}  # whose constructors are not for users
API_HEAD = """# Python API

`cluster` has `start`, `Job`, `Worker` and `SaveHandle`, and the modules `checkpoint`, `graph`,
[`ops`](ops.md) and `errors`. [The eager context](eager.md) describes `Context` and `CustomDevice`.
"""
COMMANDS_HEAD = """# Commands

Results and a program's output go to stdout, and podslice's own progress to stderr. There is more on
[`ckpt`](ckpt-command.md) and on [`graph`](../graphs/README.md#the-command).

| Exit status | Meaning |
|---|---|
| 0 | Success |
| 1 | The job or the test failed, `ray job stop` stopped it, or the cluster cannot be reached |
| 2 | A wrong call or launch file |
| 130 | Ctrl-C |
| 143 | The job [stopped before its end](../guides/recovery.md#stopping), and can be run again |
"""


def call_form(name, function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def paragraphs(thing):
    return [" ".join(each.split()) for each in inspect.getdoc(thing).split("\n\n")]


def members(kind):
    for base in kind.__mro__[:-1]:
        for name, member in vars(base).items():
            if name.startswith("_") or not inspect.getdoc(member):
                continue
            if isinstance(member, property | cached_property):
                yield name, member
            elif inspect.isfunction(member):
                yield call_form(name, member), member


def api_page():
    lines = [NOTICE + API_HEAD]
    for title, (module, names) in API.items():
        lines.append(f"## {title}\n")
        for name in names:
            thing, prefix = getattr(module, name), module.__name__.rpartition(".")[2]
            lines.append(f"### {prefix}.{name}\n")
            if name not in MADE_FOR_YOU:
                lines.append(f"`{call_form(name, thing)}`\n")
            lines += [f"{each}\n" for each in paragraphs(thing)]
            if inspect.isclass(thing) and (found := list(members(thing))):
                lines += [f"- `{form}`: {' '.join(paragraphs(each))}" for form, each in found]
                lines.append("")
    return "\n".join(lines)


def commands(group, words):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, [*words, name])
        else:
            yield " ".join([*words, name]), command


def commands_page():
    lines = [NOTICE + COMMANDS_HEAD]
    for name, command in commands(typer.main.get_command(app), ["podslice"]):
        lines += [f"## {name}\n", " ".join(command.help.split()) + "\n"]
        for each in command.params:
            is_option = each.param_type_name == "option"
            form = (
                ", ".join(each.opts + each.secondary_opts)
                if is_option
                else each.metavar or each.name.upper()
            )
            lines.append(f"- `{form}`" + (f": {each.help}" if each.help else ""))
        lines.append("")
    return "\n".join(lines)


PAGES = {"api.md": api_page, "commands.md": commands_page}

if __name__ == "__main__":
    for file, make in PAGES.items():
        (FOLDER / file).write_text(make(), "utf-8")
