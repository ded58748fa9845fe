import os
import struct
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch

import helpers
import pumice as pm

pytestmark = pytest.mark.host


def file_of(header, data):
    return struct.pack("<Q", len(header)) + header + data


# As version 1 of the format wrote it. Later releases must still open it.
VERSION_1 = file_of(
    b'{"__metadata__":{"format":"pt","pumice_format":"1"},"count":{"dtype":"I64","shape":[],"data_offsets":[0,8]},'
    b'"weight":{"dtype":"F32","shape":[1,2],"data_offsets":[8,16]}}       ',
    bytes.fromhex("07000000000000000000c03f000000c0"),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_a_stored_version_1_file_opens(path):
    path.write_bytes(VERSION_1)
    assert {name: x.tolist() for name, x in pm.load_weights(path).items()} == {"count": 7, "weight": [[1.5, -2]]}


def test_every_dtype_and_layout_survives_and_pytorch_reads_it(path):
    array = np.arange(6).reshape(2, 3)
    state = {
        dtype: pm.matrix(array, dtype).T
        for dtype in helpers.present("float16", "float32", "float64", "int32", "int64", "uint8", "bool")
    }
    state |= {"scalar": pm.matrix(2.5), "empty": pm.zeros((0, 3)), "array": array[::-1, ::2]}
    pm.save_weights(state, path)
    for loaded in (pm.load_weights(path), safetensors.torch.load_file(path)):
        assert loaded.keys() == state.keys()
        for name, value in state.items():
            np.testing.assert_array_equal(loaded[name].numpy(), np.asarray(value), strict=True)
    assert b'"pumice_format":"1"' in path.read_bytes()


@pytest.mark.needs
def test_bfloat16_loads_exactly_and_dtype_converts_only_floats(path):
    tensors = {"w": torch.tensor([[1.5, -3e38, 1e-30, torch.inf]]).bfloat16(), "s": torch.tensor(2.0).bfloat16()}
    safetensors.torch.save_file({**tensors, "n": torch.tensor([-3], dtype=torch.int8)}, path)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(pm.load_weights(path)[name].numpy(), tensor.float().numpy(), strict=True)
    loaded = pm.load_weights(path, "float64")
    assert (loaded["w"].dtype, loaded["n"].dtype, loaded["n"].tolist()) == ("float64", "int32", [-3])


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"", "is empty"),
        (VERSION_1[:-1], "cut short"),
        (VERSION_1[:40], "cut short"),
        (VERSION_1.replace(b"[1,2]", b"[9,2]"), "damaged"),
        (VERSION_1.replace(b':"1"', b':"2"'), "format version 2"),
        (VERSION_1.replace(b"I64", b"C64"), "count in .* is C64|damaged"),
        (b"PK\x03\x04" + bytes(40), "PyTorch or pickle"),
        (b"version 1\noid sha256:0\n", "Git LFS"),
        (b"\xff" * 64, "not a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_gets_an_error_that_names_it(path, data, says):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=says) as caught:
        pm.load_weights(path)
    assert path.name in str(caught.value)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path.write_bytes(VERSION_1)
    with pytest.raises(TypeError, match="w must be a Matrix"):
        pm.save_weights({"w": [1.0]}, path)
    with pytest.raises(FileNotFoundError, match="absent"):
        pm.save_weights({}, path.parent / "absent" / path.name)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space.*{path.name}"):
        pm.save_weights({"w": pm.ones(3)}, path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (VERSION_1, [path])


def test_saving_follows_a_link_and_keeps_permissions(path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    pm.save_weights({"w": pm.ones(1)}, link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, pm.load_weights(path)["w"].item()) == (True, 0o600, 1)


def test_loading_holds_one_tensor_at_a_time_on_the_host(path):
    pm.save_weights({str(i): np.full(1 << 16, i, np.float32) for i in range(16)}, path)
    pm.load_weights(path)
    tracemalloc.start()
    try:
        loaded, peak = pm.load_weights(path), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    assert [loaded[str(i)][-1].item() for i in range(16)] == list(range(16))
