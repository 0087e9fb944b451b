"""The entry point of a submitted job: `python -m _podslice_entry run FILE ...`.

It is shipped as a package of its own, beside a list of podslice's requirements, because it must
run where they are missing. It has Ray install those, and only those, and then runs the command.
"""

import json
import logging
import os
import signal
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cluster.core.ray_internals import JOB_CONFIG_VARIABLE

_COMMAND = ["-c", "from cluster.cli.app import app; app(prog_name='podslice')"]


def missing(requirements: list[str]) -> list[str]:
    from packaging.requirements import Requirement

    def is_met(requirement: Requirement) -> bool:
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            return False
        return requirement.specifier.contains(version, prereleases=True)

    return [text for text in requirements if not is_met(Requirement(text))]


def _run_with(packages: list[str], arguments: list[str]) -> int:
    import ray

    class Environment:
        def python(self) -> str:
            return sys.executable

    job = json.loads(os.environ[JOB_CONFIG_VARIABLE])
    runtime_env = job["runtime_env"]
    if other := {"conda", "uv"} & runtime_env.keys():
        sys.exit(
            f"error: podslice needs {', '.join(packages)}. Add them to runtime_env.{min(other)}."
        )
    print(f"Installing what this cluster lacks: {', '.join(packages)}", flush=True)
    users_pip = runtime_env.get("pip") or {}
    pip = runtime_env["pip"] = {**users_pip, "packages": users_pip.get("packages", []) + packages}
    if users_pip:  # the workers' own list replaces the job's, so it must be as long
        arguments = [*arguments, f"runtime_env.pip={json.dumps(pip)}"]
    ray.init(logging_level=logging.ERROR, log_to_driver=False)
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=False
    )
    # Ray keeps the environment for as long as this actor lives.
    actor_class: Any = ray.remote(Environment)
    holder = actor_class.options(
        num_cpus=0, runtime_env={"pip": pip}, scheduling_strategy=here
    ).remote()
    try:
        python = ray.get(holder.python.remote())  # Ray's set-up timeout bounds this wait
    except ray.exceptions.RayError as error:
        last_words = "\n".join(str(error).strip().splitlines()[-10:])
        sys.exit(
            f"error: Ray could not install {', '.join(packages)}. "
            f"Install podslice on the cluster's nodes.\n{last_words}"
        )
    signal.signal(signal.SIGTERM, lambda *_: None)  # Ray signals the command too
    env = os.environ | {JOB_CONFIG_VARIABLE: json.dumps(job)}
    status = subprocess.call([python, *_COMMAND, *arguments], env=env)
    return status if status >= 0 else 128 - status


def main() -> None:
    if find_spec("ray") is None:
        sys.exit(
            f"error: the cluster's `python` is {sys.executable}, which has no Ray. "
            "Activate Ray's environment before `ray start`."
        )
    requirements = json.loads(Path(__file__).with_name("requirements.json").read_text())
    if packages := missing(requirements):
        sys.exit(_run_with(packages, sys.argv[1:]))
    os.execv(sys.executable, [sys.executable, *_COMMAND, *sys.argv[1:]])


if __name__ == "__main__":
    main()
