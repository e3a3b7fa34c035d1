"""What transformers makes of a Llama. It runs in an interpreter of its own, which needs no JAX.

Usage: python transformers_side.py JOBS.json. A job with a `config` first writes a random model to its
folder. The logits after each prompt, and the greedy tokens, go to JOBS.json in place of the jobs.
"""

import json
import pathlib
import sys

import torch
import transformers


def answer(folder, prompts, count, config=None):
    if config:
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))
        for parameter in model.parameters():
            parameter.normal_(mean=parameter.ndim == 1, std=0.2)
        model.save_pretrained(folder, max_shard_size="50KB")
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits, tokens = [], []
    for prompt in map(torch.tensor, prompts):
        logits.append(model(prompt[None]).logits[0, -1].tolist())
        tokens.append(
            model.generate(prompt[None], max_new_tokens=count, do_sample=False)[0, len(prompt) :].tolist()
        )
    return {"logits": logits, "tokens": tokens}


if __name__ == "__main__":
    file = pathlib.Path(sys.argv[1])
    with torch.no_grad():
        file.write_text(json.dumps([answer(**job) for job in json.loads(file.read_text())]))
