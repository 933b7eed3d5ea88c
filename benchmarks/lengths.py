"""DistilBERT at lengths that a session has never seen, beside PyTorch. Usage: python -m benchmarks.lengths"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.race import ALLOCATOR, require_equal

MODEL = "distilbert/distilbert-base-uncased"
LENGTHS = np.random.default_rng(0).permutation(np.arange(12, 129))[:60].tolist()
# Each library first runs at this length, and so loads its code and packs its weights.
FIRST_LENGTH = 11


def distilbert_tape(config, weights):
    import tapegraph as tg

    tape, width, heads = tg.Tape(), config["dim"], config["n_heads"]

    def parameter(name):
        return tape.parameter(name, weights[f"distilbert.{name}"])

    def dense(layer, x):
        return tg.linear(x, parameter(f"{layer}.weight"), parameter(f"{layer}.bias"))

    def norm(layer, x):
        return tg.layer_norm(x, width, parameter(f"{layer}.weight"), parameter(f"{layer}.bias"), 1e-12)

    with tape.record("predict"):
        ids, mask = (tape.input(name, ("batch", "length"), "int64") for name in ("input_ids", "attention_mask"))
        batch, length = ids.shape
        visible = (mask != 0)[:, None, None]
        x = tg.embedding(ids, parameter("embeddings.word_embeddings.weight"))
        x = norm("embeddings.LayerNorm", x + parameter("embeddings.position_embeddings.weight")[:length])
        for layer in (f"transformer.layer.{number}" for number in range(config["n_layers"])):
            projected = (dense(f"{layer}.attention.{name}_lin", x) for name in "qkv")
            query, key, value = (each.reshape(batch, length, heads, -1).transpose(1, 2) for each in projected)
            mixed = tg.scaled_dot_product_attention(query, key, value, visible).transpose(1, 2).flatten(2)
            x = norm(f"{layer}.sa_layer_norm", dense(f"{layer}.attention.out_lin", mixed) + x)
            hidden = tg.gelu(dense(f"{layer}.ffn.lin1", x))
            x = norm(f"{layer}.output_layer_norm", dense(f"{layer}.ffn.lin2", hidden) + x)
        tape.output("last_hidden_state", x)
    return tape


def tapegraph_model(threads):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    import tapegraph as tg

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text("utf-8"))
    session = tg.Session(
        distilbert_tape(config, load_file(hf_hub_download(MODEL, "model.safetensors"))), "cpu", threads
    )
    return lambda inputs: session.run("predict", inputs)["last_hidden_state"]


def pytorch_model(threads):
    import torch
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(threads)
    module = AutoModel.from_pretrained(MODEL)

    @torch.inference_mode()
    def run(inputs):
        return module(**{name: torch.from_numpy(array) for name, array in inputs.items()}).last_hidden_state.numpy()

    return run


def two_passes(make, threads):
    """The mean seconds of a text in each pass, and the texts' last vectors."""
    run, rng = make(threads), np.random.default_rng(0)
    texts = (rng.integers(1000, 20000, (1, length)) for length in (FIRST_LENGTH, *LENGTHS))
    first, *others = ({"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in texts)
    run(first)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        vectors = [run(inputs)[0, -1].copy() for inputs in others]
        seconds.append((time.perf_counter() - start) / len(others))
    return seconds, vectors


def in_new_process(make, threads):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(two_passes, make, threads).result()


def main():
    from tapegraph.runtime.devices import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ["GLIBC_TUNABLES"] = ALLOCATOR
    in_new_process(tapegraph_model, options.threads)  # This compiles the kernels.
    makers, rounds = {"PyTorch": pytorch_model, "tapegraph": tapegraph_model}, []
    for _ in range(options.rounds):
        results = {name: in_new_process(make, options.threads) for name, make in makers.items()}
        require_equal({name: vectors for name, (_, vectors) in results.items()}, 1e-4)
        rounds.append([seconds for seconds, _ in results.values()])
    print("| Work | Ours, ms a text | PyTorch, ms a text | Ratio |\n| --- | ---: | ---: | ---: |")
    works = f"DistilBERT, {len(LENGTHS)} new lengths from 12 to 128", "The same lengths again"
    for work, theirs, ours in zip(works, *np.median(rounds, axis=0), strict=True):
        print(f"| {work} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
