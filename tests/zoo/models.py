"""Architectures from timm, torchvision and transformers, made small, with random weights and no dropout."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import nn

from tests.zoo.faithfulness import check_faithful

CLASSES = 5
WORDS = 60
SENTENCES = ("batch", "length")


@dataclass(frozen=True)
class Model:
    name: str
    library: str
    build: Callable
    make_inputs: Callable
    # The example's, and then those of the runs.
    sizes: tuple = ((2,), (1,), (3,))
    shapes: dict | None = None

    @property
    def free(self):
        names = (size for shape in (self.shapes or {}).values() for size in shape if isinstance(size, str))
        return list(dict.fromkeys(["batch", *names]))

    def check(self, device):
        torch.manual_seed(0)
        module = without_dropout(self.build())
        return check_faithful(module, self.make_inputs, self.sizes, shapes=self.shapes, device=device)


def without_dropout(module):
    for each in module.modules():
        for name, value in vars(each).items():
            is_rate = re.search("drop", name) or (name == "p" and re.search("Dropout|Stochastic", type(each).__name__))
            if is_rate and isinstance(value, float):
                setattr(each, name, 0.0)
    return module


def _unsettled(module):
    """Scales that start at 0 or near it would hide whole blocks."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.abs().max() < 1e-3:
                parameter.normal_(std=0.1)
    return module


def _vision(name, library, build, argument="x", side=32, free=False, frames=()):
    def make_inputs(batch, height=side, width=side):
        return {argument: torch.randn(batch, 3, *frames, height, width)}

    if not free:
        return Model(name, library, lambda: _unsettled(build()), make_inputs)
    sizes = (1, side, side), (1, side + 8, side), (3, side, side + 16)
    shapes = {argument: ("batch", 3, "height", "width")}
    return Model(name, library, lambda: _unsettled(build()), make_inputs, sizes, shapes)


def timm(name, architecture, side=32, free=False, **settings):
    def build():
        return import_module("timm").create_model(architecture, num_classes=CLASSES, **settings)

    return _vision(name, "timm", build, side=side, free=free)


def torchvision(name, build, **options):
    return _vision(name, "torchvision", lambda: build(import_module("torchvision.models")), **options)


def _transformer(kind, settings):
    architecture = getattr(import_module("transformers"), kind)
    return _unsettled(architecture(architecture.config_class(**settings)))


def sentences(batch, length):
    """All but the first are padded."""
    mask = torch.arange(length) < (length - torch.arange(batch)).clamp(min=1)[:, None]
    return {"input_ids": torch.randint(3, WORDS, (batch, length)), "attention_mask": mask.long()}


def text(name, kind, fixed=None, decoder=False, **settings):
    def make_inputs(batch, length, answer):
        answers = {"decoder_input_ids": torch.randint(3, WORDS, (batch, answer))} if decoder else {}
        return sentences(batch, length) | answers | (fixed or {})

    shapes = {"input_ids": SENTENCES, "attention_mask": SENTENCES}
    shapes |= {"decoder_input_ids": ("batch", "answer")} if decoder else {}
    settings = {"vocab_size": WORDS, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2} | settings
    sizes = (2, 6, 4), (1, 9, 2), (3, 5, 7)
    return Model(name, "transformers", lambda: _transformer(kind, settings), make_inputs, sizes, shapes)


def pictures(name, kind, side=32, free=False, **settings):
    return _vision(name, "transformers", lambda: _transformer(kind, settings), "pixel_values", side, free)


def _r2plus1d(models):
    video = import_module("torchvision.models.video.resnet")
    return video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1] * 4, video.R2Plus1dStem, CLASSES)


def _recurrent(kind):
    return Model(
        f"nn.{kind.__name__}",
        "torch",
        lambda: kind(6, 8, num_layers=2, batch_first=True, bidirectional=True),
        lambda batch, length: {"input": torch.randn(batch, length, 6)},
        ((2, 5), (1, 1), (3, 9)),
        {"input": (*SENTENCES, 6)},
    )


def _speech(batch, length):
    ids = torch.randint(3, WORDS, (batch, length))
    return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": ids, "use_cache": False}


ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
DECODER = ENCODER | {"num_key_value_heads": 2, "fixed": {"use_cache": False}}
NO_CACHE = {"fixed": {"use_cache": False}}
SEQUENCE_TO_SEQUENCE = {"d_model": 32} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
WHISPER = (
    SEQUENCE_TO_SEQUENCE
    | {"bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
    | {"vocab_size": WORDS, "num_mel_bins": 8, "max_source_positions": 10, "pad_token_id": 1}
)
SWIN = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4)}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
MIXER = {"img_size": 32, "embed_dim": 32, "num_blocks": 2}
STAGES = {"depths": (1, 1, 1, 1), "dims": (8, 16, 24, 32)}

MODELS = [
    timm("ResNet", "resnet10t", 64, free=True, channels=(8, 16, 24, 32)),
    timm("DenseNet", "densenet121", 64, growth_rate=8, block_config=(2, 2, 2)),
    timm("EfficientNetV2", "tf_efficientnetv2_b0", 64, channel_multiplier=0.25, depth_multiplier=0.25),
    timm("ConvNeXt", "convnext_atto", 64, free=True, **STAGES),
    timm("ConvNeXt V2", "convnextv2_atto", 64, **STAGES),
    timm("DeiT", "deit_tiny_distilled_patch16_224", **VIT),
    timm("Swin", "swin_tiny_patch4_window7_224", img_size=32, window_size=4, **SWIN),
    timm("Swin V2", "swinv2_tiny_window8_256", img_size=32, window_size=4, **SWIN),
    timm("EVA-02", "eva02_tiny_patch14_224", **VIT),
    timm("MobileNetV3", "mobilenetv3_small_050", 64),
    timm("NFNet", "test_nfnet", 64),
    timm("MaxViT", "maxvit_pico_rw_256", 64, img_size=64, depths=(1, 1, 1, 1)),
    _vision(
        "PoolFormer", "timm", lambda: import_module("timm.models").MetaFormer(num_classes=CLASSES, **STAGES), side=64
    ),
    _vision("MLP-Mixer", "timm", lambda: import_module("timm.models").MlpMixer(num_classes=CLASSES, **MIXER)),
    torchvision(
        "LR-ASPP",
        lambda models: models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES),
        argument="input",
        side=64,
    ),
    torchvision("R(2+1)D", _r2plus1d, frames=(4,)),
    torchvision("ShuffleNetV2", lambda models: models.ShuffleNetV2([2, 2, 2], [8, 16, 24, 32, 48], CLASSES), side=64),
    torchvision("SqueezeNet", lambda models: models.squeezenet1_1(num_classes=CLASSES), side=64, free=True),
    torchvision(
        "Vision Transformer", lambda models: models.VisionTransformer(32, 8, 2, 2, 32, 48, num_classes=CLASSES)
    ),
    torchvision(
        "Swin (torchvision)",
        lambda models: models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [3, 3], num_classes=CLASSES),
    ),
    _recurrent(nn.LSTM),
    _recurrent(nn.GRU),
    text("BERT", "BertForMaskedLM", **ENCODER),
    text("RoBERTa", "RobertaForSequenceClassification", **ENCODER),
    text(
        "DeBERTa V2",
        "DebertaV2Model",
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        **ENCODER,
    ),
    text("GPT-2", "GPT2LMHeadModel", n_embd=32, n_layer=2, n_head=4, **NO_CACHE),
    text("Llama", "LlamaForCausalLM", **DECODER),
    text("Gemma 2", "Gemma2ForCausalLM", head_dim=8, sliding_window=4, **DECODER),
    text("BLOOM", "BloomForCausalLM", hidden_size=32, n_layer=2, n_head=4, **NO_CACHE),
    text("T5", "T5ForConditionalGeneration", decoder=True, d_model=32, d_kv=8, d_ff=48, num_layers=1, **NO_CACHE),
    text("BART", "BartForConditionalGeneration", decoder=True, **SEQUENCE_TO_SEQUENCE, **NO_CACHE),
    Model(
        "Whisper",
        "transformers",
        lambda: _transformer("WhisperForConditionalGeneration", WHISPER),
        _speech,
        ((2, 4), (1, 7), (3, 5)),
        {"decoder_input_ids": SENTENCES},
    ),
    pictures("DINOv2", "Dinov2Model", free=True, image_size=48, patch_size=8, **ENCODER),
    pictures(
        "SegFormer",
        "SegformerForSemanticSegmentation",
        64,
        hidden_sizes=[8, 16, 24, 32],
        depths=[1] * 4,
        num_attention_heads=[1, 2, 2, 4],
        decoder_hidden_size=16,
    ),
]


def _pretrained(kind, name):
    return lambda: getattr(import_module("transformers"), kind).from_pretrained(name)


RESNET, DISTILBERT, DINO = "timm/resnet18.a1_in1k", "distilbert/distilbert-base-uncased", "facebook/dinov2-small"
PRETRAINED = [
    Model(
        RESNET,
        "timm",
        lambda: import_module("timm").create_model(f"hf-hub:{RESNET}", pretrained=True),
        lambda batch: {"x": torch.randn(batch, 3, 224, 224)},
    ),
    Model(
        DISTILBERT,
        "transformers",
        _pretrained("AutoModel", DISTILBERT),
        sentences,
        ((2, 6), (1, 20), (3, 11)),
        {"input_ids": SENTENCES, "attention_mask": SENTENCES},
    ),
    Model(
        DINO,
        "transformers",
        _pretrained("AutoModel", DINO),
        lambda batch: {"pixel_values": torch.randn(batch, 3, 224, 224)},
    ),
]
