"""Greedy generation beside transformers'. Usage: python -m benchmarks.generation [--threads N]"""

import argparse
from functools import partial

from benchmarks.race import track

PROMPT = "The history of the printing press began"
TOKENS = 64


def prompt_ids():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    from examples.generate import MODEL

    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(PROMPT).ids


def tapegraph_step(threads):
    import tapegraph as tg
    from examples.generate import generate, pretrained_tape, read_config

    prompt = prompt_ids()
    session = tg.Session(pretrained_tape(read_config(), len(prompt) + TOKENS), "cpu", threads)
    return lambda: list(generate(session, prompt, TOKENS, end=None))


def transformers_step(threads):
    import torch
    from transformers import AutoModelForCausalLM

    from examples.generate import MODEL

    torch.set_num_threads(threads)
    model, ids = AutoModelForCausalLM.from_pretrained(MODEL), torch.tensor([prompt_ids()])
    options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return torch.inference_mode()(lambda: model.generate(ids, **options)[0, ids.shape[1] :].tolist())


def main():
    from tapegraph.runtime.devices import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    threads = parser.parse_args().threads
    with track() as race:
        contenders = {"ours": partial(tapegraph_step, threads), "theirs": partial(transformers_step, threads)}
        seconds = race(contenders, rounds=5, tolerance=1e-9)
    ours, theirs = (seconds[name] / TOKENS * 1e3 for name in contenders)
    print("| Work | Ours, ms a token | transformers, ms a token | Ratio |\n| --- | ---: | ---: | ---: |")
    print(f"| DistilGPT2, {TOKENS} new tokens | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
