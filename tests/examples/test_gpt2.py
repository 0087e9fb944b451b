from pathlib import Path

import numpy as np
import psutil
import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import safe_open

CONFIG = Path(__file__).parents[2] / "configs" / "gpt2.yaml"


@pytest.fixture
def weights():
    try:
        return hf_hub_download("openai-community/gpt2", "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("openai-community/gpt2 is not cached, and Hugging Face cannot be reached")


def test_gpt2_saved_on_two_hosts_opens_on_three_and_in_tensorflow(
    weights, podslice_job, tmp_path, capsys
):
    prefix = str(tmp_path / "ckpt")
    saving = podslice_job(CONFIG, f"args.prefix={prefix}")
    saving.run_program()
    saving.close()
    assert "verified: 160 tensors" in capsys.readouterr().out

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
