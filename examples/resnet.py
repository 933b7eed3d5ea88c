"""Classifies a photograph with ResNet-18 and published ImageNet weights, and no PyTorch.

python examples/resnet.py [PHOTOGRAPH] [--save resnet18.tape]

The weights are timm's resnet18.a1_in1k, from Ross Wightman's PyTorch Image Models (Apache 2.0).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from photographs import CREDIT, sample_photograph
from PIL import Image, ImageOps

import tapegraph as tg
from tapegraph import nn

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"
# timm's files do not name ImageNet's classes, and this model's do.
CLASS_NAMES = "microsoft/resnet-50", "config.json"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride != 1:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x):
        branch = tg.relu(self.bn1(self.conv1(x)))
        return tg.relu(self.bn2(self.conv2(branch)) + self.downsample(x))


class ResNet18(nn.Module):
    """The attributes are named as the checkpoint's tensors are."""

    def __init__(self, classes=1000):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, stride=2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, stride=2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, stride=2), Block(512, 512))
        self.fc = nn.Linear(512, classes)

    def forward(self, x):
        x = tg.max_pool2d(tg.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def pretrained_tape(size=224):
    tape = tg.Tape()
    model = tape.add(ResNet18()).eval()
    tape.load_weights(hf_hub_download(*WEIGHTS))
    with tape.record("predict"):
        tape.output("logits", model(tape.input("x", ("batch", 3, size, size))))
    return tape


def prepared(path, size=224):
    """The middle of a photograph, as a batch of one that is normalised as the training set was."""
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (size, size))
    return ((np.asarray(square) / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)[None]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", type=Path, nargs="?", help="by default, one that scikit-learn ships")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also export the model: .tape, .onnx or weights")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if options.photograph is None:
        print(CREDIT)
    try:
        x = prepared(options.photograph or sample_photograph("china"))
    except OSError as error:
        parser.error(str(error))

    tape = pretrained_tape()
    with tg.Session(tape, options.device) as session:
        (logits,) = session.run("predict", {"x": x})["logits"]
    names = json.loads(Path(hf_hub_download(*CLASS_NAMES)).read_bytes())["id2label"]
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-logits)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {names[str(index)]}")
    if options.save:
        tape.export(options.save)


if __name__ == "__main__":
    main()
