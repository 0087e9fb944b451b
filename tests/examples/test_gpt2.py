from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import safe_open
from tokenizers import Tokenizer

pytestmark = pytest.mark.slow

MODEL = "openai-community/gpt2"
CONFIG = Path(__file__).parents[2] / "configs" / "gpt2.yaml"


@pytest.fixture
def weights():
    try:
        hf_hub_download(MODEL, "config.json")
        hf_hub_download(MODEL, "tokenizer.json")
        return hf_hub_download(MODEL, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip(f"{MODEL} is not cached, and Hugging Face cannot be reached")


def reference_logits(weights, tokens):
    """GPT-2 in float64, one head at a time, with nothing of podslice or of the example."""
    with safe_open(weights, "np") as file:

        def pair(name):
            return (file.get_tensor(f"{name}.{part}").astype(float) for part in ("weight", "bias"))

        def affine(x, name):
            weight, bias = pair(name)
            return x @ weight + bias

        def normed(x, name):
            gain, bias = pair(name)
            return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * gain + bias

        words = file.get_tensor("wte.weight").astype(float)
        x = words[tokens] + file.get_tensor("wpe.weight")[: len(tokens)]
        for i in range(12):
            columns = np.hsplit(affine(normed(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn"), 36)
            heads = []
            for q, k, v in zip(columns[:12], columns[12:24], columns[24:], strict=True):
                attention = np.tril(np.exp(q @ k.T / 8))
                heads.append(attention @ v / attention.sum(1)[:, None])
            x = x + affine(np.hstack(heads), f"h.{i}.attn.c_proj")
            h = affine(normed(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            h = h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2
            x = x + affine(h, f"h.{i}.mlp.c_proj")
        return normed(x, "ln_f") @ words.T


def test_gpt2_runs_and_saves_on_two_hosts_then_opens_on_three_and_in_tensorflow(
    weights, podslice_job, tmp_path, capsys
):
    prefix = str(tmp_path / "ckpt")
    saving = podslice_job(CONFIG, f"args.prefix={prefix}", "args.new_tokens=2")
    (tokens, logits), (_, same_logits) = saving.run_program()
    held = saving.run(
        lambda w: sum(b.nbytes for b in w.variables["wte.weight"].value.payload.blocks.values())
    )
    saving.close()
    said = capsys.readouterr().out
    assert "verified: 160 tensors" in said
    assert max(held) < 0.51 * sum(held)
    expected = reference_logits(weights, tokens)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert np.array_equal(logits, same_logits)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    assert tokenizer.decode([*tokens, int(expected[-1].argmax())]) in said

    restoring = podslice_job(hosts=3)
    before = psutil.Process().memory_info().rss
    restoring.restore(prefix, "auto")
    restoring.save(tmp_path / "again")
    assert psutil.Process().memory_info().rss - before < 30e6  # the model is 548e6

    import tensorflow as tf

    readers = [tf.train.load_checkpoint(path) for path in (prefix, str(tmp_path / "again"))]
    with safe_open(weights, "np") as original:
        names = sorted(original.keys())
        assert sorted(readers[0].get_variable_to_shape_map()) == names
        for name in names:
            expected = original.get_tensor(name)
            for got in (restoring.get(name), *(reader.get_tensor(name) for reader in readers)):
                assert got.shape == expected.shape
                assert np.array_equal(got.view(np.uint32), expected.view(np.uint32)), name
