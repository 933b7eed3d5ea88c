"""Fine-tunes DistilBERT to classify sentences of any length.

python examples/sentences.py build/sentences [--table FILE.csv]

The first run makes a tape of the model, and needs PyTorch and transformers. Once the folder has it, neither is needed.
FILE.csv has the columns ``text`` and ``label``. The default is to tell which package of Python's standard library a
sentence documents. The weights are distilbert/distilbert-base-uncased, by Hugging Face (Apache 2.0).
"""

import argparse
import ast
import csv
import sysconfig
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import tapegraph as tg

MODEL = "distilbert/distilbert-base-uncased"
PACKAGES = ("asyncio", "email", "logging", "unittest")
SENTENCES = ("batch", "length")
INPUTS = ("input_ids", "attention_mask")
MOST_TOKENS = 128
BATCH_SIZE = 16


def import_model(name, classes, folder):
    """Writes the tape, with a new head and a training program, and the tokenizer."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=classes)
    example = tokenizer(["An example."], return_tensors="pt", return_token_type_ids=False)
    tape = tg.from_torch(model, example, shapes=dict.fromkeys(INPUTS, SENTENCES))
    with tape.record("train"):
        logits = tape.call("forward", {name: tape.input(name, SENTENCES, "int64") for name in INPUTS})["logits"]
        loss = tg.cross_entropy(logits, tape.input("labels", ("batch",), "int64"))
        loss.backward()
        tg.optim.AdamW(tape.parameters(), lr=5e-5).step()
        tape.output("loss", loss)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    tape.save(folder / "imported.tape")


def docstrings():
    """The first sentence of each, with its package."""
    found = {}
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                text = ast.get_docstring(node) if isinstance(node, ast.FunctionDef | ast.ClassDef) else None
                if text:
                    found.setdefault(" ".join(text.partition("\n\n")[0].split()).partition(". ")[0], package)
    return list(found.items())


def read_table(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = [(row.get("text"), row.get("label")) for row in csv.DictReader(file)]
    if len(rows) < 5 or not all(text and label for text, label in rows):
        raise SystemExit(f"{path} needs commas between the columns text and label, and at least 5 rows that have both")
    return rows


def batches(tokenizer, rows, classes):
    """Each is padded only to its own longest sentence."""
    for start in range(0, len(rows), BATCH_SIZE):
        texts, labels = zip(*rows[start : start + BATCH_SIZE], strict=True)
        encoded = tokenizer.encode_batch(texts)
        inputs = {
            "input_ids": [each.ids for each in encoded],
            "attention_mask": [each.attention_mask for each in encoded],
        }
        yield inputs, np.array([classes.index(label) for label in labels])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the tapes go")
    parser.add_argument("--table", type=Path, metavar="FILE.csv")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    folder, generator = options.folder, np.random.default_rng(0)

    rows = docstrings() if options.table is None else read_table(options.table)
    generator.shuffle(rows)
    classes = sorted({label for _, label in rows})
    held_out, training = rows[: len(rows) // 5], rows[len(rows) // 5 :]
    if (folder / "imported.tape").exists():
        print(f"Starting from {folder / 'imported.tape'}. Remove it for another model, or another number of classes.")
    else:
        folder.mkdir(parents=True, exist_ok=True)
        import_model(options.model, len(classes), folder)

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    print(f"{len(training)} sentences to learn from, and {len(held_out)} held out, in the classes {', '.join(classes)}")
    with tg.Session(tg.load(folder / "imported.tape"), options.device) as session:
        for epoch in range(1, options.epochs + 1):
            generator.shuffle(training)
            steps = batches(tokenizer, training, classes)
            loss = np.mean([session.run("train", inputs | {"labels": labels})["loss"] for inputs, labels in steps])
            tests = batches(tokenizer, held_out, classes)
            right = sum(
                (session.run("predict", inputs)["logits"].argmax(1) == labels).sum() for inputs, labels in tests
            )
            print(f"epoch {epoch}: loss {loss:.3f}, {right / len(held_out):.0%} of the held-out sentences right")
        session.to_tape().export(folder / "tuned.tape", "predict")


if __name__ == "__main__":
    main()
