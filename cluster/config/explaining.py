"""pydantic's findings, said in the launch file's terms."""

import re
from collections.abc import Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from cluster.config.document import Document
from cluster.config.models import (
    BestConfig,
    CheckpointsConfig,
    ContextConfig,
    JobConfig,
    Range,
    Section,
)
from cluster.config.problems import MAX_SHOWN, KeyPath, Problem, closest, did_you_mean, dotted
from cluster.config.values import wrong

_SECTIONS: dict[KeyPath, type[Section]] = {
    (): JobConfig,
    ("hosts",): Range,
    ("slices",): Range,
    ("checkpoints",): CheckpointsConfig,
    ("checkpoints", "keep_best"): BestConfig,
    ("context",): ContextConfig,
}
_OTHER_WORDS = {
    "workers": "hosts",
    "num_workers": "hosts",
    "nodes": "hosts",
    "devices": "devices_per_host",
    "topology": "slice",
    "tpu": "slice",
    "num_slices": "slices",
    "entrypoint": "program",
    "script": "program",
    "arguments": "args",
    "environment": "env",
    "env_vars": "env",
    "dir": "directory",
    "path": "directory",
    "heartbeat": "heartbeat_timeout",
    "minimum": "min",
    "maximum": "max",
    "async": "asynchronous",
}
_EXAMPLES = {
    "hosts": "{min: 2, max: 4}",
    "slices": "{min: 1, max: 4}",
    "mesh": "{data: 2, model: -1}",
    "args": "{steps: 200}",
    "checkpoints": "{directory: runs/mine}",
    "keep_best": "{metric: loss, count: 2}",
    "env": "{NAME: value}",
    "runtime_env": "{pip: [einops]}",
    "resources": "{CPU: 1}",
    "context": "{cpus: 2}",
    "custom_devices": "{LOG: devices.py:Logger}",
}
# The keys whose values can make another key wrong.
_DEPENDS_ON: dict[KeyPath, tuple[str, ...]] = {
    ("mesh",): ("mesh", "slice", "slices", "hosts", "devices_per_host"),
    ("slices",): ("slice",),
    ("slices", "max"): ("slices",),
    ("hosts",): ("slice", "slices"),
    ("hosts", "max"): ("hosts",),
    ("devices_per_host",): ("slice", "hosts"),
    ("platform",): ("backend", "slice"),
    ("resources",): ("resources", "platform"),
    ("runtime_env",): ("runtime_env",),
}


def explain(error: ValidationError, document: Document) -> Iterator[Problem]:
    findings = []
    for finding in error.errors(include_url=False):
        path = tuple(step for step in finding["loc"] if step != "[key]")
        findings.append((document.place_of(path), path, finding))
    findings.sort(key=lambda each: each[0].order)
    for place, path, finding in findings[:MAX_SHOWN]:
        text = _reason(finding, path)
        causes = [p for p in document.overrides_under(*_DEPENDS_ON.get(path, ())) if p != place]
        if causes:
            text += f" (with {' and '.join(map(str, causes))})"
        yield Problem(place, text, path)
    # These are only counted, and the search for a cure is slow.
    for place, path, finding in findings[MAX_SHOWN:]:
        yield Problem(place, finding["msg"], path)


def _reason(finding: ErrorDetails, path: KeyPath) -> str:
    value, context = finding["input"], finding.get("ctx", {})
    match finding["type"]:
        case "value_error":
            return str(context["error"])
        case "extra_forbidden" | "missing" | "dict_type" if (
            path[0] == "custom_devices" and len(path) > 2
        ):
            return "write a device with arguments as {device: devices.py:Logger, args: {level: 2}}"
        case "extra_forbidden":
            return _unknown_key(path)
        case "missing":
            return (
                f"this key is required, as in {_example_for(path)}: {_EXAMPLES[_example_for(path)]}"
            )
        case "literal_error":
            choices = re.findall("'([^']*)'", context["expected"])
            return wrong(context["expected"], value) + did_you_mean(value, choices)
        case "dict_type" | "model_type":
            return wrong(f"keys and values, as in {_EXAMPLES[_example_for(path)]}", value)
        case "greater_than_equal":
            return wrong(f"{context['ge']} or more", value)
        case "less_than_equal":
            return wrong(f"at most {context['le']:,}", value)
    return finding["msg"]


def _example_for(path: KeyPath) -> str:
    return "keep_best" if path[:2] == ("checkpoints", "keep_best") else str(path[0])


def _unknown_key(path: KeyPath) -> str:
    section, key = path[:-1], str(path[-1])
    known = list(_SECTIONS[section].model_fields)
    for home, model in _SECTIONS.items():
        if key in model.model_fields:
            where = f"under {dotted(home)}" if home else "at the top level, not indented"
            return f"unknown key here; it belongs {where}"
    head, dot, rest = key.partition(".")
    if dot and head in known:
        return f"unknown key; dots work only in overrides, so write {head}: {{{rest}: ...}}"
    match = _OTHER_WORDS[key] if _OTHER_WORDS.get(key) in known else closest(key, known)
    if match:
        return f"unknown key; did you mean {match!r}?"
    cure = "" if section else f"for an argument of the program use args.{key}; "
    return f"unknown key; {cure}the keys are {', '.join(known)}"
