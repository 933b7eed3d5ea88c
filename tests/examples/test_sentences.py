import runpy
import sys

import pytest

import tapegraph as tg
from tests.cli.models import ROOT

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "very", "good", "bad"]


def test_it_trains_on_sentences_of_any_length_and_then_needs_no_pytorch(tmp_path, monkeypatch, capsys, torch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(vocab_size=len(WORDS), n_layers=1, n_heads=2, dim=8, hidden_dim=8)
    transformers.DistilBertModel(config).save_pretrained("model")
    transformers.BertTokenizer({word: number for number, word in enumerate(WORDS)}).save_pretrained("model")
    rows = [f"{'very ' * count}{word},{word}" for count in range(12) for word in ("good", "bad")]
    (tmp_path / "table.csv").write_text("\n".join(["text,label", *rows]))
    monkeypatch.setattr(
        sys, "argv", ["sentences.py", "out", "--table", "table.csv", "--model", "model", "--device", "reference"]
    )

    def last_line():
        runpy.run_path(str(ROOT / "examples" / "sentences.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()[-1]

    first = last_line()
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setitem(sys.modules, "transformers", None)

    assert first.startswith("epoch 1: loss 0.69")
    assert last_line() == first
    before, after = (tg.load(f"out/{name}.tape").state_dict() for name in ("imported", "tuned"))
    assert before.keys() == after.keys()
    assert all((before[name] != after[name]).any() for name in before if name.endswith("weight"))
