import pytest

from tests.examples.scripts import downloaded, run_example

MODEL = "distilbert/distilgpt2"
PROMPT = "The history of the printing press began"


def test_it_writes_what_transformers_greedy_search_does():
    transformers = pytest.importorskip("transformers")
    downloaded(MODEL, "model.safetensors")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    (expected,) = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=24, do_sample=False)
    assert len(set(expected[-24:].tolist())) > 10
    assert run_example("generate", PROMPT, "--tokens", 24, "--device", "cpu") == tokenizer.decode(expected) + "\n"
