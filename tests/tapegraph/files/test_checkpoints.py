import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import tapegraph as tg
from tapegraph.tape import data_of

WEIGHTS = {"body.weight": np.float32([1, 2]), "body.bias": np.float32([3]), "head.weight": np.float32([4, 5, 6])}
SHARDS = {"body.weight": "a.safetensors", "body.bias": "b.safetensors", "head.weight": "a.safetensors"}


def loaded(source, ids=WEIGHTS):
    tape = tg.Tape()
    for name, value in zip(ids, WEIGHTS.values(), strict=True):
        tape.parameter(name, np.zeros_like(value))
    tape.load_weights(source)
    return [value.tolist() for value in data_of(tape).values.values()]


def prefixed(prefix):
    return {prefix + name: value for name, value in WEIGHTS.items()}


@pytest.mark.parametrize(
    "prefix", ["_orig_mod.", "module.", "module._orig_mod.", "_orig_mod.module.", "module.module."]
)
def test_a_wrapper_s_prefix_is_dropped(tmp_path, prefix):
    save_file(prefixed(prefix), tmp_path / "w.safetensors")

    assert loaded(tmp_path / "w.safetensors") == loaded(prefixed(prefix)) == [[1, 2], [3], [4, 5, 6]]


def test_a_compiled_submodule_loads():
    names = ["body._orig_mod.weight", "body._orig_mod.bias", "head.weight"]

    assert loaded(dict(zip(names, WEIGHTS.values(), strict=True))) == [[1, 2], [3], [4, 5, 6]]


@pytest.mark.parametrize("prefix", ["module.", "module.module."])
def test_a_model_s_own_prefix_stays(prefix):
    assert loaded(prefixed(prefix), prefixed("module.")) == [[1, 2], [3], [4, 5, 6]]


def test_a_weight_under_two_spellings_is_not_merged():
    with pytest.raises(tg.InputError, match=r"extra: '_orig_mod\.body\.bias'"):
        loaded(WEIGHTS | {"_orig_mod.body.bias": [9]})


def test_any_other_prefix_is_named_as_the_cause():
    with pytest.raises(tg.InputError, match=r"the given names have the prefix 'model\.'"):
        loaded(prefixed("model."))
    with pytest.raises(tg.InputError, match=r"the tape's ids have the prefix 'net\.'"):
        loaded(WEIGHTS, prefixed("net."))


@pytest.fixture
def index(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for shard in set(SHARDS.values()):
        save_file({name: WEIGHTS[name] for name in SHARDS if SHARDS[name] == shard}, folder / shard)
    (path := folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": SHARDS}))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_load_through_their_index(index, encoding):
    index.write_bytes(f"\r\n{index.read_text()}\r\n".encode(encoding))

    assert loaded(index) == [[1, 2], [3], [4, 5, 6]]


def test_the_index_and_its_shards_may_be_links_into_a_cache(index, tmp_path):
    for number, path in enumerate(list(index.parent.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))

    assert loaded(index) == [[1, 2], [3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        *((name, "beside the index") for name in ("../b.safetensors", "/b", "sub/b", "..\\b", "C:b", "..", "", "b\0")),
        ("c.safetensors", "cannot read .*c.safetensors"),
        ("a.safetensors", "the shard 'a.safetensors' does not hold 'body.bias'"),
        ("model.safetensors.index.json", "not a .npy, .npz or .safetensors file: it looks like JSON"),
        (3, "no 'weight_map'"),
    ],
)
def test_a_wrong_shard_is_named(index, shard, message):
    index.write_text(json.dumps({"weight_map": SHARDS | {"body.bias": shard}}))

    with pytest.raises(tg.TapeError, match=message):
        loaded(index)


@pytest.mark.parametrize(("text", "message"), [('{"layers": 2}', "no 'weight_map'"), ('{"a": [', "JSON.*line 1")])
def test_other_json_is_refused(index, text, message):
    index.write_text(text)

    with pytest.raises(tg.FormatError, match=message):
        loaded(index)
