"""Continues a text with DistilGPT2, from a tape with a key/value cache, and no PyTorch.

python examples/generate.py [PROMPT] [--tokens 64] [--save gpt2.tape]

The weights are distilbert/distilgpt2, by Hugging Face (Apache 2.0).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import tapegraph as tg

MODEL = "distilbert/distilgpt2"


def gpt2_tape(config, weights, capacity):
    """Its program ``next`` reads ``ids`` from the position ``start`` on, and gives the likeliest next ``token``.

    The keys and values of up to ``capacity`` tokens stay in the tape's state, so each token is read only once.
    """
    tape, width, heads = tg.Tape(), config["n_embd"], config["n_head"]

    def parameters(layer):
        return [tape.parameter(name, weights[f"transformer.{name}"]) for name in (f"{layer}.weight", f"{layer}.bias")]

    def norm(layer, x):
        return tg.layer_norm(x, width, *parameters(layer), config["layer_norm_epsilon"])

    def dense(layer, x):
        weight, bias = parameters(layer)
        return x @ weight + bias

    def cached(name, rows, positions):
        cache = tape.state(name, np.zeros((heads, capacity, width // heads), np.float32))
        return cache.index_copy_(1, positions, rows)

    words, places = (tape.parameter(name, weights[f"transformer.{name}"]) for name in ("wte.weight", "wpe.weight"))
    with tape.record("next"):
        ids = tape.input("ids", ("length",), "int64")
        positions = tape.input("start", (), "int64") + tg.arange("length")
        # The mask also hides what an earlier text left in the cache.
        visible = tg.arange(capacity) <= positions[:, None]
        x = tg.embedding(ids, words) + tg.embedding(positions, places)
        for block in (f"h.{number}" for number in range(config["n_layer"])):
            with tape.scope(block):
                projected = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x))
                query, key, value = projected.reshape("length", 3, heads, -1).permute(1, 2, 0, 3)
                keys, values = cached(f"{block}.keys", key, positions), cached(f"{block}.values", value, positions)
                mixed = tg.scaled_dot_product_attention(query, keys, values, visible)
                x = x + dense(f"{block}.attn.c_proj", mixed.transpose(0, 1).flatten(1))
                hidden = tg.gelu(dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x)), approximate="tanh")
                x = x + dense(f"{block}.mlp.c_proj", hidden)
        tape.output("token", tg.linear(norm("ln_f", x[-1]), words).argmax())
    return tape


def generate(session, prompt, count, end):
    """Greedy search: up to ``count`` tokens, of which the last may be ``end``."""
    ids, start = prompt, 0
    for _ in range(count):
        token = int(session.run("next", {"ids": ids, "start": start})["token"])
        yield token
        if token == end:
            return
        ids, start = [token], start + len(ids)


def read_config():
    return json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text("utf-8"))


def pretrained_tape(config, capacity):
    return gpt2_tape(config, load_file(hf_hub_download(MODEL, "model.safetensors")), capacity)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The history of the printing press began")
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="how many to add")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also save the tape")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    config, tokenizer = read_config(), Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = tokenizer.encode(options.prompt).ids or [config["bos_token_id"]]
    room = config["n_positions"] - len(prompt)
    if not 1 <= options.tokens <= room:
        parser.error(
            f"the model reads {config['n_positions']} tokens and the prompt has {len(prompt)}, "
            f"so it cannot add {options.tokens}"
        )
    tape = pretrained_tape(config, len(prompt) + options.tokens)
    if options.save:
        tape.save(options.save)
    with tg.Session(tape, options.device) as session:
        print(tokenizer.decode([*prompt, *generate(session, prompt, options.tokens, config["eos_token_id"])]))


if __name__ == "__main__":
    main()
