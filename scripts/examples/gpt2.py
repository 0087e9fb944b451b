"""Shard GPT-2's weights, save them, restore them with another layout, and continue a prompt."""

import json
from pathlib import Path

import numpy as np
import transformer
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from cluster import checkpoint, errors, ops

FULLY_SHARDED = {"*.attn.bias": (), "*.bias": ("data",), "*ln_*": (), "*.weight": ("data", "model")}


def main(worker, model, prefix, prompt, new_tokens):
    """Returns the prompt's tokens and their logits."""
    say = print if worker.index == 0 else lambda *_: None
    say(f"fetching {model} from Hugging Face, unless it is cached")
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()
    tokens = tokenizer.encode(str(prompt)).ids or [config["bos_token_id"]]
    if len(tokens) + new_tokens > config["n_positions"]:
        raise errors.InvalidArgumentError(
            f"{model} reads at most {config['n_positions']} tokens: shorten prompt or new_tokens"
        )

    source = hf_hub_download(model, "model.safetensors")
    worker.restore(source, sharding=FULLY_SHARDED)
    worker.restore(worker.save(prefix), sharding=transformer.SHARDING)
    count = len(worker.variables)
    with checkpoint.open(source) as original:
        for name, variable in worker.variables.items():
            restored, expected = variable.value.numpy(), original.read(name)
            if not np.array_equal(restored.view(np.uint8), expected.view(np.uint8)):
                raise AssertionError(f"{name} changed on its way through the checkpoint")
    say(f"verified: {count} tensors, restored with another layout, match bit for bit")

    params = {name: variable.value for name, variable in worker.variables.items()}

    def scores(text):
        batch = worker.distribute(np.array([text]))
        return transformer.logits(params, batch, config["n_layer"], config["n_head"])[0]

    text = list(tokens)
    for step in range(1, new_tokens + 1):
        last = scores(text)[-1]
        worker.report(step, probability=ops.max(ops.softmax(last)))
        text.append(int(ops.argmax(last)))
    say(tokenizer.decode(text))
    return tokens, scores(tokens).numpy()
