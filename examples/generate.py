"""Samples text from distilgpt2 with top-p, with and without `fs.patch(model, sampling=True)`.

It downloads the model from huggingface.co.
"""

import copy
import time

import torch
import transformers

import fused_softmax as fs

MODEL_NAME = "distilbert/distilgpt2"
SETTINGS = {"do_sample": True, "temperature": 0.8, "top_k": 0, "top_p": 0.9}


def generate_tokens(model, prompts, token_count):
    options = {"min_new_tokens": token_count, "max_new_tokens": token_count, "pad_token_id": 0}
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), **options, **SETTINGS)


def compare_sampling(original, prompts, token_count=16):
    models = {"transformers": original, "fused": fs.patch(copy.deepcopy(original), sampling=True)}
    sequences = {}
    for name, model in models.items():
        generate_tokens(model, prompts, 1)  # the first call compiles
        start = time.perf_counter()
        sequences[name] = generate_tokens(model, prompts, token_count)
        seconds = time.perf_counter() - start
        print(f"{name:13} {len(prompts) * token_count / seconds:.0f} tokens per second")
    return sequences


if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME)
    prompts = tokenizer(["The best way to learn is"] * 32, return_tensors="pt")["input_ids"]
    for sequences in compare_sampling(model, prompts).values():
        print(tokenizer.decode(sequences[0]))
