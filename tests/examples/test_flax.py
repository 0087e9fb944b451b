"""The Flax example, on distilgpt2's real weights: killed on 2 processes, and resumed on 1."""

import os
import re
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import safe_open

from cluster import checkpoint

pytestmark = pytest.mark.slow

nnx = pytest.importorskip("flax.nnx")

SCRIPTS = Path(__file__).parents[2] / "scripts"
EXAMPLE = str(SCRIPTS / "examples" / "finetune_flax.py")
MODEL = "distilbert/distilgpt2"
VERSION = re.search(r"^version=(\S+)", (SCRIPTS / "setup_transformers").read_text(), re.M)[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TRANSFORMERS = CACHE / "podslice" / f"transformers-{VERSION}-{sys.implementation.cache_tag}"


@contextmanager
def launched(folder, count, steps):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, EXAMPLE, folder, "--save-every=2", f"--steps={steps}"]
    command += [f"--coordinator={address}", f"--processes={count}"]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with ExitStack() as stack:
        ranks = []
        for rank in range(count):
            process = subprocess.Popen(
                [*command, f"--process={rank}"], env=env, stdout=subprocess.PIPE, text=True
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield ranks


def losses(process):
    for line in process.stdout:
        if found := re.fullmatch(r"step (\d+): loss (\S+)\n", line):
            yield int(found[1]), float(found[2])


@pytest.fixture(scope="module")
def weights():
    try:
        files = ("config.json", "tokenizer.json", "model.safetensors")
        return [hf_hub_download(MODEL, file) for file in files][-1]
    except LocalEntryNotFoundError:
        pytest.skip(f"{MODEL} is not cached, and Hugging Face cannot be reached")


@pytest.fixture(scope="module")
def run(weights, tmp_path_factory):
    """The folder, the step that was last saved before the kill, and the losses before and after."""
    folder, before = tmp_path_factory.mktemp("flax"), {}
    with launched(folder, 2, steps=12) as ranks:
        for step, loss in losses(ranks[0]):
            before[step] = loss
            saved = max(checkpoint.Checkpointer(folder / "checkpoints").steps(), default=step)
            if step >= saved + 2:  # the second step after a save depends on the saved moments
                break
        for rank in ranks:
            os.kill(rank.pid, signal.SIGKILL)
        assert [rank.wait(30) for rank in ranks] == [-signal.SIGKILL] * 2
    with checkpoint.open(folder / "checkpoints") as stored:
        assert len(stored.pieces("optimizer/0/mu/wte/embedding/value")) == 2
    with launched(folder, 1, steps=step) as [alone]:
        after = dict(losses(alone))
        assert alone.wait(60) == 0
    return folder, saved, before, after


def test_it_resumes_on_fewer_processes_and_takes_the_same_steps(run, weights):
    folder, saved, before, after = run
    assert before[1] < 6  # random weights would give log(50,257), or 10.8
    assert after == pytest.approx({n: before[n] for n in before if n > saved}, abs=1e-3)
    with (
        safe_open(folder / "export" / "model.safetensors", "np") as exported,
        safe_open(weights, "np") as original,
        checkpoint.open(folder / "checkpoints") as last,
    ):
        assert last.read("optimizer/0/count") == max(before)
        tuned = exported.get_tensor(name := "transformer.h.5.mlp.c_fc.weight")
        np.testing.assert_array_equal(tuned, last.read("params/h/5/mlp/c_fc/kernel/value"))
        assert 0 < np.abs(tuned - original.get_tensor(name)).max() < 0.01


@pytest.mark.skipif(not TRANSFORMERS.is_dir(), reason="run scripts/setup_transformers first")
def test_transformers_loads_the_export_and_gives_the_same_logits(run, run_python, tmp_path):
    pytest.importorskip("torch")
    folder, tokens = run[0], [[464, 45933, 28764, 2497, 257, 4074]]
    script = f"""
        import sys, numpy, torch, transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        model, faults = load(sys.argv[1], output_loading_info=True)
        assert not any(faults.values()), faults
        numpy.save("logits", model(torch.tensor({tokens})).logits.detach().numpy())
    """
    run_python(script, folder / "export", env={"PYTHONPATH": str(TRANSFORMERS)})

    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("devices",))):
        like = nnx.eval_shape(runpy.run_path(EXAMPLE)["Gpt2"])
        form, params = nnx.split(like)
        params = checkpoint.restore(folder / "checkpoints", {"params": params})["params"]
        ours = jax.jit(lambda params: nnx.merge(form, params)(np.array(tokens)))(params)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), ours, atol=2e-3)
