import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_graphs import load, proto

import pumice as pm

pytestmark = pytest.mark.host
ADD = "(float[N, 4] x) => (float[N, 4] y) { y = Add (x, w) }"
W, X = np.float32([1, 2, 3, 4]), np.zeros((1, 4), np.float32)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 16\n"


def test_everything_unsupported_is_listed_at_once_with_its_nodes():
    text = """(float[2, 2] x, string[2] q) => (float[2, 2] y) {
        a = ImageDecoder (x) b = ImageDecoder (x) c = other.Fancy (x) d = Conv <strides = [0]> (x, x)
        e = Cast <to = 14> (x) f = Gelu <approximate = "fast"> (x) g = Relu <slope = 1> (x)
        h = Add (x) y = Relu (x, x) }"""
    with pytest.raises(ValueError) as error:
        load(text)
    assert [line.strip() for line in str(error.value).splitlines()[1:]] == [
        "ImageDecoder: nodes 'ImageDecoder_0', 'ImageDecoder_1'",
        "other::Fancy: node 'Fancy_2'",
        "Conv with strides=[0], which must be positive: node 'Conv_3'",
        "Cast with to=complex64: node 'Cast_4'",
        "Gelu with approximate='fast': node 'Gelu_5'",
        "Relu with the attribute slope: node 'Relu_6'",
        "Add without its b: node 'Add_7'",
        "Relu with 2 inputs: node 'Relu_8'",
        "tensor(string): input 'q'",
    ]


def test_an_opset_before_the_first_is_refused_only_where_it_differs():
    assert load(ADD.replace("Add (x, w)", "Identity (x)"), 3).run(None, {"x": X})[0].tolist() == X.tolist()
    with pytest.raises(ValueError, match=r"Add in opset 5 .*from 6 to"):
        load(ADD, 5, w=W)


@pytest.mark.parametrize(
    ("node", "says"),
    [
        ("Reshape (x)", "Reshape without its shape"),
        ("Concat (x, x)", "Concat without its axis"),
        ("Concat <axis = 0> ()", "Concat with 0 inputs"),
        ("Softmax <axis = 1.5> (x)", "Softmax with axis=1.5"),
        ("Flatten <axis = [1]> (x)", r"Flatten with axis=\[1\]"),
        ('Transpose <perm = "yx"> (x)', "Transpose with perm='yx'"),
        ("Transpose <perm = [0, 0]> (x)", "must name each axis once"),
        ("MaxPool <kernel_shape = [2, 2], pads = [1, 1]> (x)", "different numbers of axes"),
        ("DepthToSpace <blocksize = 0> (x)", "blocksize=0, which must be positive"),
        ('Einsum <equation = "ij,jk"> (x)', "has 2 terms, but there are 1 operands"),
        ("NonMaxSuppression (x)", "NonMaxSuppression without its scores"),
        ("Constant <value = 1> ()", "Constant: node"),
    ],
)
def test_a_node_that_is_not_valid_is_refused_at_load(node, says):
    with pytest.raises(ValueError, match=says):
        load(ADD.replace("Add (x, w)", node))


def test_a_box_of_an_image_that_is_not_there_or_a_negative_class_is_an_error():
    text = "(float[1, 1, 2, 2] x, int64[1] i) => (float[1, 1, 1, 1] y) { y = RoiAlign (x, box, i) }"
    with pytest.raises(IndexError, match="roi_align: index 1 is out of range"):
        load(text, box=W[None]).run(None, {"x": X.reshape(1, 1, 2, 2), "i": [1]})
    with pytest.raises(IndexError, match="out of range for an axis of size 4"):
        load("(float[1, 4] x, int64[1] i) => (float y) { y = SoftmaxCrossEntropyLoss (x, i) }").run(
            None, {"x": X, "i": [-1]}
        )


@pytest.mark.parametrize(
    ("names", "feed", "kind", "says"),
    [
        (
            None,
            {"input": X},
            ValueError,
            r"no input 'input'; input 'x' is missing. The model takes 'x' float32\[N, 4\]",
        ),
        (None, {"x": X[:, :3]}, ValueError, r"'x' must be float32\[N, 4\], but has shape \(1, 3\)"),
        (None, {"x": X[0]}, ValueError, "Add a batch axis"),
        (None, {"x": X.astype(np.float64)}, TypeError, r"must be float32\[N, 4\], but is float64"),
        (None, {"x": [[1], [2, 3]]}, ValueError, "must be an array of float32"),
        (None, {"x": "text"}, TypeError, "must be float32"),
        (None, [X], TypeError, "must be a dict"),
        (["z"], {"x": X}, ValueError, "no output 'z'. The model gives 'y'"),
        ("y", {"x": X}, TypeError, "list of names"),
    ],
)
def test_a_wrong_feed_says_what_was_expected(names, feed, kind, says):
    with pytest.raises(kind, match=says):
        load(ADD, w=W).run(names, feed)


def test_a_wrong_call_says_what_was_expected():
    model, x = load(ADD, w=W), pm.matrix(X)
    for arguments, kind, says in [
        ((X,), TypeError, "must be a Matrix"),
        ((x, x), TypeError, "takes 'x'"),
        ((), ValueError, "'x' is missing"),
        ((x.astype("int32"),), TypeError, "but is int32"),
        ((x.T,), ValueError, r"has shape \(4, 1\)"),
    ]:
        with pytest.raises(kind, match=says):
            model(*arguments)
    with pytest.raises(ValueError, match="dtype must be None, 'float16' or 'float32'"):
        load(ADD, dtype="int32", w=W)


def test_an_error_inside_names_its_node_and_leaves_the_model_usable():
    model = load(ADD.replace("4", "C"), w=W)
    for _ in range(3):
        with pytest.raises(ValueError, match=r"node 'Add_0' \(Add\): .*\(1, 3\) and \(4,\)"):
            model.run(None, {"x": X[:, :3]})
    assert model.run(None, {"x": X})[0].tolist() == [W.tolist()]


def test_a_token_outside_its_table_is_refused():
    model = load("(int64[N] ids) => (float[N] y) { y = Gather (w, ids) }", w=W)
    with pytest.raises(ValueError, match=r"index 4 is out of range for an axis of size 4.* in Gather_0"):
        model.run(None, {"ids": [0, 4]})


def test_every_truncation_is_refused():
    data = proto(ADD, w=W).SerializeToString()
    without_last_opset = len(data) - len(onnx.ModelProto(opset_import=proto(ADD).opset_import[1:]).SerializeToString())
    for length in range(without_last_opset):
        with pytest.raises(ValueError, match=r"truncated|empty"):
            pm.load_onnx(data[:length])


def test_a_file_that_is_no_model_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    with pytest.raises(FileNotFoundError):
        pm.load_onnx(path)
    path.write_text(POINTER)
    with pytest.raises(ValueError, match=r"model\.onnx.*Git LFS pointer"):
        pm.load_onnx(path)
    with pytest.raises(ValueError, match="reads 'w', which nothing before it makes"):
        load(ADD)
    damaged = proto(ADD, w=W)
    damaged.graph.initializer[0].raw_data = b"abc"
    with pytest.raises(ValueError, match=r"'w' of shape \[4\] is damaged"):
        pm.load_onnx(damaged.SerializeToString())


def external(folder, location, **entries):
    model = proto(ADD, w=W)
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_beside_the_model_and_through_a_download_caches_links(tmp_path):
    path = external(tmp_path / "blobs", "weights", offset=4, length=16)
    (tmp_path / "blobs/weights").write_bytes(b"skip" + W.tobytes())
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    for one in (path, tmp_path / "snapshot/model.onnx"):
        assert pm.load_onnx(one).run(None, {"x": X})[0].tolist() == [W.tolist()]
    with pytest.raises(ValueError, match="Give the model's path"):
        pm.load_onnx(path.read_bytes())


def test_bad_external_data_is_refused(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (tmp_path / "other").write_bytes(W.tobytes())
    (folder / "link").symlink_to(tmp_path / "other")
    (folder / "short").write_bytes(W.tobytes()[:-1])
    (folder / "pointer").write_text(POINTER)
    for location, entries, says in [
        *((one, {}, "outside the model's folder") for one in ("../other", "a/../../other", tmp_path / "other", "link")),
        ("absent", {}, "is missing"),
        ("short", {}, "truncated: it has 15 bytes, and 16 are needed"),
        ("pointer", {}, "Git LFS pointer"),
        ("short", {"length": 8}, "is 8 bytes at 0"),
        ("short", {"offset": "start"}, "described wrongly"),
    ]:
        with pytest.raises(ValueError, match=says):
            pm.load_onnx(external(folder, location, **entries))


def test_onnx_is_needed_only_to_load_and_most_of_it_not_even_then(tmp_path):
    onnx.save(proto(ADD, w=W), tmp_path / "model.onnx")
    script = """
import sys
sys.modules["onnx"] = None
import pumice as pm
try:
    pm.load_onnx(sys.argv[1])
except ImportError as error:
    print(error)
del sys.modules["onnx"]
pm.load_onnx(sys.argv[1])
assert "onnx" not in sys.modules
import onnx
onnx.checker.check_model(onnx.load(sys.argv[1]))
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pip install 'pumice[onnx]'" in done.stdout
