import shlex
from pathlib import Path

import ray
from ruamel.yaml import YAML

from cluster.config import load_config
from cluster.job.slices import Wanted

ROOT = Path(__file__).parents[2]


def test_the_manifest_asks_for_the_slice_that_its_launch_file_needs():
    spec = YAML(typ="safe").load(ROOT / "configs" / "kuberay_tpu.yaml")["spec"]
    command, verb, file, *overrides = shlex.split(spec["entrypoint"])
    config = load_config(ROOT / Path(file).relative_to("/app"), overrides)
    assert (command, verb, config.platform) == ("podslice", "run", "tpu")
    assert config.checkpoints.directory.startswith("gs://")
    assert config.args["batch"] % config.mesh_axes["data"] == 0
    assert config.args.keys() == load_config(ROOT / "configs" / "distilgpt2.yaml").args.keys()

    [group] = spec["rayClusterSpec"]["workerGroupSpecs"]
    pod, wanted = group["template"]["spec"], Wanted.of(config)
    assert spec["rayClusterSpec"]["rayVersion"] == ray.__version__
    assert group["numOfHosts"] == wanted.hosts
    assert pod["containers"][0]["resources"]["limits"]["google.com/tpu"] == str(wanted.tpus)
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": f"tpu-{wanted.version}-podslice",
        "cloud.google.com/gke-tpu-topology": wanted.shape,
    }


def test_every_pod_drains_for_most_of_its_grace_period():
    cluster = YAML(typ="safe").load(ROOT / "configs" / "kuberay_tpu.yaml")["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        env = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        drain = int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert (
            pod["terminationGracePeriodSeconds"] / 2 < drain < pod["terminationGracePeriodSeconds"]
        )
