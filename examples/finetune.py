"""Imports ResNet-18 from ONNX, fine-tunes it with a new head, and exports it, all from the command line.

python examples/finetune.py build/finetune [--photographs FOLDER] [--model MODEL.onnx]

FOLDER has a subfolder for each class. The default is pictures of handwritten digits, which are no class of ImageNet's.
MODEL is a classifier that takes images normalised as ImageNet's are. The default is made from timm's weights.
"""

import argparse
from pathlib import Path

from digits import CREDIT, load_digits, write_by_class, write_picture
from mnist import tapegraph
from resnet import MEAN, STD, pretrained_tape


def write_digits(folder, count):
    """Returns a further digit's picture, which is not among them, and its class."""
    train, test = load_digits(count, 1)
    unseen = folder.with_name("unseen.png")
    write_by_class(folder, train)
    write_picture(unseen, test["x"][0])
    return unseen, test["y"][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the models go")
    parser.add_argument("--photographs", type=Path, metavar="FOLDER")
    parser.add_argument("--model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("--shape", metavar="NAME=batch,3,H,W", help="frees the batch size of a model that fixes it")
    parser.add_argument("--digits", type=int, default=1500, help="how many, of which a fifth are held out")
    parser.add_argument("--size", type=int, default=96, help="the side of the default model's input, in pixels")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    folder, photographs, device = options.folder, options.photographs, ("--device", options.device)
    if photographs is not None and not photographs.is_dir():
        parser.error(f"{photographs} is not a folder")

    folder.mkdir(parents=True, exist_ok=True)
    if photographs is None:
        print(CREDIT)
        photographs = folder / "digits"
        unseen, digit = write_digits(photographs, options.digits)
    classes = sum(each.is_dir() and not each.name.startswith(".") for each in photographs.iterdir())
    model, imported, tuned = options.model or folder / "resnet18.onnx", folder / "imported.tape", folder / "tuned.tape"
    if options.model is None:
        # timm publishes the weights alone, and PyTorch's exporter would need PyTorch.
        pretrained_tape(options.size).export(model)

    tapegraph("import", model, *(("--shape", options.shape) if options.shape else ()), "-o", imported)
    head = "--loss", "cross-entropy", "--new-head", classes, "--freeze", "*"
    data = "--data", photographs, "--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))
    schedule = "--epochs", options.epochs, "--batch-size", 16, "--lr", 0.01, "--schedule", "cosine", "--validation", 0.2
    tapegraph("train", imported, *head, *data, *schedule, *device, "--save", tuned)
    if options.photographs is None:
        tapegraph("run", tuned, "-i", unseen, *device)
        print(f"That picture shows a {digit}.")
    tapegraph("export", tuned, "-o", folder / "tuned.onnx")


if __name__ == "__main__":
    main()
