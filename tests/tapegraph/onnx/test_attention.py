"""Attention and rotary embeddings at free sizes. The standard's node tests cover their settings at fixed ones."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tapegraph.onnx.importer import from_onnx
from tests.tapegraph.onnx.models import assert_same, model_of, normal, refusal, run_tape

pytestmark = pytest.mark.skipif(onnx.defs.onnx_opset_version() < 25, reason="this onnx package has no such Attention")


def assert_imports_like_the_standard(model, runs):
    tape, standard = from_onnx(model), ReferenceEvaluator(model)
    for feeds in runs:
        assert_same(run_tape(tape, feeds), dict(zip(standard.output_names, standard.run(None, feeds), strict=True)))


@pytest.mark.parametrize("settings", ["is_causal = 1", "softcap = 0.5", "left_window_size = 1, right_window_size = 0"])
def test_a_decoder_with_a_cache_of_any_length(settings):
    heads = "q_num_heads = 4, kv_num_heads = 2"
    text = f"""(float[n, length, 16] x, float[n, length, 8] new, float[n, 2, past, 4] cache, int64[n, length] at,
        bool[length, known] mask) => (y, keys, values) {{
        q = RotaryEmbedding<num_heads = 4, interleaved = 1>(x, cos, sin, at)
        y, keys, values = Attention<{heads}, {settings}>(q, new, new, mask, cache, cache) }}"""
    runs = [
        {
            "x": normal(n, length, 16),
            "new": normal(n, length, 8),
            "cache": normal(n, 2, past, 4),
            "at": np.tile(np.arange(past, past + length), (n, 1)),
            "mask": normal(length, known) > -0.5,
        }
        for n, length, past, known in ((1, 1, 5, 6), (3, 4, 2, 5))
    ]
    model = model_of(text, 25, cos=np.cos(normal(9, 2)), sin=np.sin(normal(9, 2)))
    assert_imports_like_the_standard(model, runs)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Attention(x, x, x)", "q_num_heads must divide the last axis"),
        ("Attention<q_num_heads = 2, kv_num_heads = 3>(x, x, x)", "features"),
        ('Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x, "", x)', "must be given together"),
        ("Attention<q_num_heads = 2, kv_num_heads = 2, left_window_size = -2>(x, x, x)", "at least -1, not -2"),
        ("RotaryEmbedding<num_heads = 2>(x, x, x)", "cannot rotate 3 features"),
        ("RotaryEmbedding<num_heads = 1>(x, x, x)", "what cos_cache gives"),
    ],
)
def test_settings_that_do_not_fit(node, message):
    assert message in refusal(model_of(f"(float[n, 2, 6] x) => (y) {{ y = {node} }}", 25))
