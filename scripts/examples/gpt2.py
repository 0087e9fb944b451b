"""Shard GPT-2's weights over the mesh, save them, and restore them with another layout."""

import numpy as np
from huggingface_hub import hf_hub_download

from cluster import checkpoint

BY_ROWS = {"*.attn.bias": (), "*.bias": ("model",), "*ln_*": (), "*.weight": ("data", "model")}
BY_COLUMNS = {"*.attn.bias": (), "*.bias": (), "*ln_*": ("data",), "*.weight": ("model", "data")}


def main(worker, model, prefix):
    if worker.index == 0:
        print(f"fetching {model} from Hugging Face, unless it is cached")
    source = hf_hub_download(model, "model.safetensors")
    worker.restore(source, sharding=BY_ROWS)
    saved = worker.save(prefix)
    worker.restore(saved.prefix, sharding=BY_COLUMNS)

    with checkpoint.open(source) as original:
        for name, variable in worker.variables.items():
            restored, expected = variable.value.numpy(), original.read(name)
            if not np.array_equal(restored.view(np.uint8), expected.view(np.uint8)):
                raise AssertionError(f"{name} changed on its way through the checkpoint")
    if worker.index == 0:
        count = len(worker.variables)
        print(f"verified: {count} tensors, restored with another layout, match bit for bit")
