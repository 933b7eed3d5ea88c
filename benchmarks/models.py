"""Networks written once, for ``torch`` or for ``tapegraph``: each function takes the library."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple


def mlp(library):
    nn = library.nn
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(True), nn.Linear(128, 128), nn.ReLU(True), nn.Linear(128, 10))


def lenet5(library):
    nn = library.nn
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(True), nn.Linear(120, 84), nn.ReLU(True), nn.Linear(84, 10)),
    )


def mnist_cnn(library):
    nn = library.nn
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(True), nn.Conv2d(32, 64, 3), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(9216, 128), nn.ReLU(True), nn.Linear(128, 10)),
    )


def _normed(nn, channels, filters, kernel, stride=1, groups=1, dilation=1):
    padding = kernel // 2 * dilation
    return nn.Conv2d(channels, filters, kernel, stride, padding, dilation, groups, bias=False), nn.BatchNorm2d(filters)


def _two_paths(library, body, shortcut, join):
    class TwoPaths(library.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.shortcut = library.nn.Sequential(*body), library.nn.Sequential(*shortcut)

        def forward(self, x):
            return join(self.body(x), self.shortcut(x))

    return TwoPaths()


def _add_in_place(total, other):
    total += other
    return total


def _classifier(nn, channels, classes=1000):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


def _resnet(library, depths, expansion):
    nn, channels = library.nn, 64
    layers = [*_normed(nn, 3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            filters = width * expansion
            if expansion == 1:
                body = *_normed(nn, channels, width, 3, stride), nn.ReLU(True), *_normed(nn, width, width, 3)
            else:
                body = *_normed(nn, channels, width, 1), nn.ReLU(True), *_normed(nn, width, width, 3, stride)
                body += (nn.ReLU(True), *_normed(nn, width, filters, 1))
            shortcut = _normed(nn, channels, filters, 1, stride) if channels != filters else ()
            layers += [_two_paths(library, body, shortcut, _add_in_place), nn.ReLU(True)]
            channels = filters
    return nn.Sequential(*layers, *_classifier(nn, channels))


resnet18 = partial(_resnet, depths=(2, 2, 2, 2), expansion=1)
resnet50 = partial(_resnet, depths=(3, 4, 6, 3), expansion=4)


def mobilenet_v2(library):
    nn, channels = library.nn, 32
    layers = [*_normed(nn, 3, 32, 3, 2), nn.ReLU6(True)]
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, filters, depth, first_stride in stages:
        for block in range(depth):
            wide = channels * expansion
            body = [*_normed(nn, channels, wide, 1), nn.ReLU6(True)] if expansion > 1 else []
            body += [*_normed(nn, wide, wide, 3, 1 if block else first_stride, groups=wide), nn.ReLU6(True)]
            body += _normed(nn, wide, filters, 1)
            layers += [_two_paths(library, body, (), _add_in_place)] if block else body
            channels = filters
    return nn.Sequential(*layers, *_normed(nn, 320, 1280, 1), nn.ReLU6(True), *_classifier(nn, 1280))


def unet(library):
    """Three levels around a dilated bottom, with four classes a pixel."""
    nn = library.nn

    def twice(channels, filters, dilations=(1, 1)):
        first = _normed(nn, channels, filters, 3, dilation=dilations[0])
        return *first, nn.ReLU(True), *_normed(nn, filters, filters, 3, dilation=dilations[1]), nn.ReLU(True)

    def level(channels, filters):
        below = twice(filters, 2 * filters, (2, 4)) if filters == 128 else level(filters, 2 * filters)
        around = nn.MaxPool2d(2), *below, nn.ConvTranspose2d(2 * filters, filters, 2, 2)
        joined = _two_paths(library, around, (), lambda *both: library.cat(both, 1))
        return *twice(channels, filters), joined, *twice(2 * filters, filters)

    return nn.Sequential(*level(3, 32), nn.Conv2d(32, 4, 1))


def unet_3d(library):
    """Three levels around a bottom, as for scans, with three classes a voxel."""
    nn = library.nn

    def normed(channels, filters):
        return nn.Conv3d(channels, filters, 3, padding=1, bias=False), nn.BatchNorm3d(filters), nn.ReLU(True)

    def twice(channels, filters):
        return *normed(channels, filters), *normed(filters, filters)

    def level(channels, filters):
        below = twice(filters, 2 * filters) if filters == 64 else level(filters, 2 * filters)
        around = nn.MaxPool3d(2), *below, nn.ConvTranspose3d(2 * filters, filters, 2, 2)
        joined = _two_paths(library, around, (), lambda *both: library.cat(both, 1))
        return *twice(channels, filters), joined, *twice(2 * filters, filters)

    return nn.Sequential(*level(1, 16), nn.Conv3d(16, 3, 1))


def mixed(library):
    """Nothing that a library would have tuned for: odd channel counts, and every kind of convolution."""
    nn = library.nn
    inner = nn.Conv2d(57, 57, 3, 1, 1, groups=57), nn.GELU(), nn.Conv2d(57, 57, 1)
    return nn.Sequential(
        *(*_normed(nn, 3, 21, 5), nn.SiLU(), *_normed(nn, 21, 39, 3, 2), nn.LeakyReLU(0.1, True)),
        *(nn.Conv2d(39, 57, 3, 1, 2, 2, groups=3), nn.GroupNorm(3, 57), nn.ReLU(True)),
        *(_two_paths(library, inner, (), _add_in_place), nn.AvgPool2d(2), *_normed(nn, 57, 75, 3), nn.ReLU(True)),
        *(nn.ConvTranspose2d(75, 43, 4, 2, 1), nn.ReLU(True), nn.Conv2d(43, 90, (1, 7), padding=(0, 3)), nn.ReLU(True)),
        *(nn.MaxPool2d(3, 2), *_classifier(nn, 90, 17)),
    )


def _transformer_blocks(library, tokens, width, heads, depth, is_causal):
    nn = library.nn
    # Called directly, as PyTorch's encoder layer demands a mask beside ``is_causal``.
    attend = getattr(nn, "functional", library).scaled_dot_product_attention

    class Attention(nn.Module):
        def forward(self, x):
            parts = library.chunk(x, 3, -1)
            q, k, v = (part.reshape(-1, tokens, heads, width // heads).transpose(1, 2) for part in parts)
            return attend(q, k, v, is_causal=is_causal).transpose(1, 2).flatten(2)

    def residual(widening, middle, narrowing):
        return _two_paths(library, (nn.LayerNorm(width), widening, middle, narrowing), (), operator.add)

    for _ in range(depth):
        yield residual(nn.Linear(width, 3 * width), Attention(), nn.Linear(width, width))
        yield residual(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def transformer(library, vocabulary, context=64, width=96, heads=4, depth=2):
    """Predicts each next token, at the sizes of examples/char_transformer.py."""
    nn = library.nn

    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)

        def forward(self, x):
            return self.tokens(x) + self.positions.weight

    blocks = _transformer_blocks(library, context, width, heads, depth, is_causal=True)
    return nn.Sequential(Tokens(), *blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary))


def vit_tiny(library, width=192, tokens=197):
    nn = library.nn

    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.positions = nn.Conv2d(3, width, 16, 16), nn.Embedding(tokens, width)

        def forward(self, x):
            patches = self.patches(x).flatten(2).transpose(1, 2)
            return library.cat([library.zeros_like(patches[:, :1]), patches], 1) + self.positions.weight

    class ClassToken(nn.Module):
        def forward(self, x):
            return x[:, 0]

    blocks = _transformer_blocks(library, tokens, width, heads=3, depth=12, is_causal=False)
    return nn.Sequential(Patches(), *blocks, nn.LayerNorm(width), ClassToken(), nn.Linear(width, 1000))


def bag_of_words(library, vocabulary, width=128):
    """Classifies a text by the mean of its tokens' vectors. Nearly all of its work is on the embedding."""
    nn = library.nn

    class Mean(nn.Module):
        def forward(self, x):
            return x.mean(1)

    return nn.Sequential(nn.Embedding(vocabulary, width), Mean(), nn.Linear(width, 20))


def loss_of(cross_entropy, logits, labels):
    """A sequence's logits have their classes last."""
    if logits.ndim == 3:
        logits, labels = logits.flatten(0, 1), labels.flatten()
    return cross_entropy(logits, labels)


class Model(NamedTuple):
    build: Callable
    # Of one sample, and of its labels.
    shape: tuple[int, ...]
    classes: int
    label_shape: tuple[int, ...] = ()
    # How many kinds of token it takes, or None if it takes floats.
    vocabulary: int | None = None


# GPT-2 has so many words.
_CHARACTERS, _WORDS = 100, 50_257
MODELS = {
    "MLP": Model(mlp, (64,), 10),
    "LeNet-5": Model(lenet5, (1, 28, 28), 10),
    "MNIST CNN": Model(mnist_cnn, (1, 28, 28), 10),
    "ResNet-18": Model(resnet18, (3, 224, 224), 1000),
    "ResNet-50": Model(resnet50, (3, 224, 224), 1000),
    "MobileNetV2": Model(mobilenet_v2, (3, 224, 224), 1000),
    "ViT-tiny": Model(vit_tiny, (3, 224, 224), 1000),
    "U-Net": Model(unet, (3, 128, 128), 4, (128, 128)),
    "3-D U-Net": Model(unet_3d, (1, 48, 48, 48), 3, (48, 48, 48)),
    "Mixed CNN": Model(mixed, (3, 60, 60), 17),
    "Transformer": Model(partial(transformer, vocabulary=_CHARACTERS), (64,), _CHARACTERS, (64,), _CHARACTERS),
    "Embedding": Model(partial(bag_of_words, vocabulary=_WORDS), (128,), 20, (), _WORDS),
}
