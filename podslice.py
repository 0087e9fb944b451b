"""The `podslice` command's entry. It has a name of its own so that it can tell when a user's
`cluster.py` or `actors.py` hides the package of that name."""

import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> None:
    for package in ("cluster", "actors"):
        spec = find_spec(package)
        if spec is None or spec.origin is None:
            continue
        found = Path(spec.origin).resolve()
        if spec.submodule_search_locations is not None:
            found = found.parent
        if not (found.is_dir() and found.with_name("podslice.py").is_file()):
            print(
                f"error: {found} hides podslice's own package `{package}`. Rename it.",
                file=sys.stderr,
            )
            sys.exit(2)
    try:
        from cluster.cli.app import app

        app(prog_name="podslice")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
