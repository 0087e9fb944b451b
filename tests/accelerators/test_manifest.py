import os
import shlex
from pathlib import Path

import jsonschema
import pytest
import ray
from ruamel.yaml import YAML

from cluster.config import load_config
from cluster.job.tpu_slices import SliceSpec

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["kuberay_tpu.yaml", "kuberay_two_slices.yaml"])
def manifest(request):
    return YAML(typ="safe").load(ROOT / "configs" / request.param)


def test_the_manifest_asks_for_the_slices_that_its_launch_file_needs(manifest):
    spec = manifest["spec"]
    command, verb, file, *overrides = shlex.split(spec["entrypoint"])
    config = load_config(ROOT / Path(file).relative_to("/app"), overrides)
    assert (command, verb, config.platform) == ("podslice", "run", "tpu")
    assert config.checkpoints.directory.startswith("gs://")
    assert config.args["batch"] % config.mesh_axes["data"] == 0
    assert config.args.keys() == load_config(ROOT / "configs" / "distilgpt2.yaml").args.keys()

    [group] = spec["rayClusterSpec"]["workerGroupSpecs"]
    pod, wanted = group["template"]["spec"], SliceSpec.of(config)
    assert spec["rayClusterSpec"]["rayVersion"] == ray.__version__
    assert group["replicas"] == group["maxReplicas"] == config.slice_count
    assert group["numOfHosts"] == wanted.hosts
    assert pod["containers"][0]["resources"]["limits"]["google.com/tpu"] == str(wanted.chips)
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": f"tpu-{wanted.version}-podslice",
        "cloud.google.com/gke-tpu-topology": wanted.shape,
    }


def test_every_pod_drains_for_most_of_its_grace_period(manifest):
    cluster = manifest["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        env = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        drain = int(env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert (
            pod["terminationGracePeriodSeconds"] / 2 < drain < pod["terminationGracePeriodSeconds"]
        )


def closed(schema):
    """Kubernetes drops a key that the schema lacks, so here it is an error."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    is_object = schema.get("type") == "object" and "properties" in schema
    return {"additionalProperties": False, **inner} if is_object else inner


@pytest.fixture(scope="module")
def validator():
    if not (file := os.environ.get("KUBERAY_CRD")):
        pytest.skip("KUBERAY_CRD does not name a copy of KubeRay's ray.io_rayjobs.yaml")
    versions = YAML(typ="safe").load(Path(file))["spec"]["versions"]
    [v1] = (each for each in versions if each["name"] == "v1")
    return jsonschema.Draft4Validator(closed(v1["schema"]["openAPIV3Schema"]))


def test_the_manifest_fits_kuberays_schema(validator, manifest):
    validator.validate(manifest)
    manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["numHosts"] = 2
    assert not validator.is_valid(manifest)
