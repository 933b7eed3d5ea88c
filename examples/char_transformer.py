"""Trains a small transformer to predict the next character of a text, and samples from it.

python examples/char_transformer.py [--text FILE] [--save model.tape]

The default text is the reference manual that Python ships for help(), by the Python Software Foundation.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tapegraph as tg
from tapegraph import nn

HEADS = 4


class CharTransformer(nn.Module):
    def __init__(self, characters, context, width, layers):
        super().__init__()
        self.characters = nn.Embedding(characters, width)
        self.positions = nn.Parameter(np.zeros((context, width), np.float32))
        for table in (self.characters.weight, self.positions):
            nn.init.normal_(table, std=0.1)
        layer = nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width))
        self.head = nn.Linear(width, characters)

    def forward(self, x):
        return self.head(self.encoder(self.characters(x) + self.positions, is_causal=True))


def record(model, context, seed):
    tape = tg.Tape(seed)
    tape.add(model)

    def windows(name):
        return tape.input(name, ("batch", context), dtype="int64")

    def loss_of(logits):
        return tg.cross_entropy(logits.flatten(0, 1), windows("y").flatten())

    with tape.record("train"):
        loss = loss_of(model.train()(windows("x")))
        loss.backward()
        tg.clip_grad_norm_(tape.parameters(), 1.0)
        tg.optim.AdamW(tape.parameters()).step()
        tape.output("loss", loss)
    with tape.record("evaluate"):
        tape.output("loss", loss_of(model.eval()(windows("x"))))
    with tape.record("predict"):
        tape.output("logits", model.eval()(windows("x")))
    return tape


def random_windows(codes, count, context, generator):
    """Stretches of the text, and the same moved on by one character."""
    stretches = codes[generator.integers(len(codes) - context, size=(count, 1)) + np.arange(context + 1)]
    return {"x": stretches[:, :-1], "y": stretches[:, 1:]}


def sample(session, prompt, count, context, generator, temperature=0.7):
    codes = list(prompt)
    for _ in range(count):
        recent = codes[-context:]
        # The model is causal, so what pads the window on the right changes nothing.
        logits = session.run("predict", {"x": [recent + [0] * (context - len(recent))]})["logits"][0, len(recent) - 1]
        codes.append(int(np.argmax(logits / temperature + generator.gumbel(size=len(logits)))))
    return codes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, metavar="FILE")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--context", type=int, default=64, help="how many characters the model sees")
    parser.add_argument("--width", type=int, default=96, help=f"a multiple of {HEADS}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=5e-3, help="the highest learning rate")
    parser.add_argument("--sample", type=int, default=400, help="how many characters to write")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, metavar="FILE")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    context, generator = options.context, np.random.default_rng(options.seed)

    # Several topics share passages, which would otherwise be both trained on and held out.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = options.text.read_text(encoding="utf-8") if options.text else "\n\n".join(paragraphs)
    if len(text) // 10 <= context:
        parser.error(f"the text has {len(text)} characters, and needs at least {10 * (context + 1)}")
    alphabet, codes = np.unique(list(text), return_inverse=True)
    training, held_out = np.split(codes, [len(codes) - len(codes) // 10])
    validation = random_windows(held_out, 4 * options.batch_size, context, generator)
    print(f"{len(text):,} characters, of {len(alphabet)} kinds: guessing has a loss of {math.log(len(alphabet)):.3f}")

    tape = record(CharTransformer(len(alphabet), context, options.width, options.layers), context, options.seed)
    with tg.Session(tape, options.device, precision=options.precision) as session:
        for step in range(1, options.steps + 1):
            # The rate rises over the first tenth of the run, and then falls.
            session.write("lr", options.lr * np.interp(step / options.steps, [0, 0.1, 1], [0, 1, 0.05]))
            loss = session.run("train", random_windows(training, options.batch_size, context, generator))["loss"]
            if step % 250 == 0 or step == options.steps:
                print(f"step {step}: loss {loss:.3f}, held-out loss {session.run('evaluate', validation)['loss']:.3f}")
        if options.save:
            session.save(options.save)
        print("\n" + "".join(alphabet[sample(session, codes[:8].tolist(), options.sample, context, generator)]))


if __name__ == "__main__":
    main()
