"""Small helpers for messages."""

from collections.abc import Iterable, Mapping
from itertools import groupby


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`host 3`, or `hosts 0-2, 5`."""
    ordered = sorted(numbers)
    spans: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        spans += map(str, run) if len(run) < 3 else [f"{run[0]}-{run[-1]}"]
    return f"{noun}{'' if len(ordered) == 1 else 's'} {', '.join(spans)}"


def some(names: Iterable[str], most: int = 5) -> str:
    listed = list(names)
    shown = ", ".join(map(repr, listed[:most]))
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most:,} more"


def byte_size(size: float) -> str:
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007
        size /= 1000
        if size < 1000:
            break
    return f"{size:.1f} {unit}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def by_host(texts: Mapping[int, str], form: str) -> str:
    """One `form` for each distinct text, with the hosts that have it."""
    hosts_by_text: dict[str, list[int]] = {}
    for host, text in sorted(texts.items()):
        hosts_by_text.setdefault(text, []).append(host)
    return "\n".join(
        form.format(hosts=numbered("host", hosts), text=text.rstrip())
        for text, hosts in hosts_by_text.items()
    )
