"""A draw of OpInfo's samples through the table of operators. `scripts/check-models torch operators` runs them all."""

import sys
import types

import aten_cases
import numpy as np
import pytest
import torch

import helpers
import pumice as pm
from pumice.ml.torch.graph import OPERATORS

pytestmark = pytest.mark.host

NAMES = (
    "__getitem__ index_put index_fill scatter_reduce.mean masked_scatter searchsorted unique roll diagonal_scatter "
    "bfloat16 special.log_ndtr logcumsumexp "
    "atan2 fmod std_mean cummax median prod linalg.vector_norm addbmm fft.hfft2 fft.ihfft fft.irfft2 "
    "nn.functional.embedding_bag "
    "nn.functional.adaptive_max_pool2d nn.functional.avg_pool3d nn.functional.interpolate.trilinear "
    "nn.functional.conv_transpose1d nn.functional.unfold nn.functional.nll_loss nn.functional.smooth_l1_loss"
)
IN_OTHER_DTYPES = (
    "abs:complex64 stft:complex64 addbmm:int64 nn.functional.linear:int64 nn.functional.max_pool2d:int64 "
    "arange:int64 linspace.tensor_overload:int64 fft.hfft2:bool atan2:bool _unsafe_masked_index:float32"
)


@pytest.mark.parametrize("name", NAMES.split())
def test_values_and_gradients(name):
    op = aten_cases.table()[name]
    for sample in helpers.some(aten_cases.samples(op), 2):
        aten_cases.check(op, sample)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", IN_OTHER_DTYPES.split())
def test_other_dtypes(case):
    name, dtype = case.split(":")
    op = aten_cases.table()[name]
    for sample in helpers.some(aten_cases.samples(op, getattr(torch, dtype)), 3):
        aten_cases.check(op, sample)


def test_a_convolution_of_integers_is_refused_by_name():
    op = aten_cases.table()["nn.functional.conv2d"]
    with pytest.raises(aten_cases.Refused, match=r"conv2d.* on torch\.int64"):
        aten_cases.check(op, aten_cases.samples(op, torch.int64)[0])


def test_resizing_takes_a_size_and_factors_that_do_not_lead_to_it():
    op = aten_cases.table()["_upsample_bilinear2d_aa"]
    for sample in aten_cases.samples(op)[-2:]:
        assert sample.kwargs["scales_h"]
        aten_cases.check(op, sample)


def test_a_detector_may_call_batched_nms_on_any_number_of_boxes(monkeypatch):
    """The tests have no torchvision, so a function that cannot be exported stands for its own."""

    def batched_nms(boxes, scores, idxs, iou_threshold):
        return "many" if boxes.numel() > 4000 else "few"

    class Detector(torch.nn.Module):
        def forward(self, boxes, scores, classes):
            sure = scores > 0.1
            return scores[sure][batched_nms(boxes[sure], scores[sure], classes[sure], iou_threshold=0.5)]

    monkeypatch.setitem(sys.modules, "torchvision.ops.boxes", types.SimpleNamespace(batched_nms=batched_nms))
    boxes, classes = pm.matrix([[0.0, 0, 2, 2]] * 4 + [[5, 5, 6, 6]]), pm.matrix([7, 7, -3, -3, 7])
    model = pm.from_torch(Detector(), (boxes, scores := pm.matrix([0.5, 0.75, 0.25, 0, 1]), classes))
    assert model(boxes, scores, classes).tolist() == [1, 0.75, 0.25]
    assert model(boxes, scores * 0, classes).tolist() == []
    assert batched_nms(torch.ones(1), None, None, 0) == "few"


def test_torchvisions_operators():
    boxes = pm.matrix([[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]])
    assert OPERATORS["torchvision.nms"](boxes, pm.matrix([0.5, 0.9, 0.7]), 0.5).tolist() == [1, 2]
    x, w = torch.rand(2, 2, 4, 6), torch.rand(3, 2, 3, 2)
    whole = OPERATORS["torchvision.roi_align"](pm.matrix(x), pm.matrix([[1.0, 0, 0, 6, 4]]), 1.0, 2, 3, -1, True)
    helpers.assert_close(whole, torch.nn.functional.avg_pool2d(x[1:], 2))
    wanted = torch.nn.functional.conv2d(x, w, None, (1, 2), (1, 0))
    given = map(pm.matrix, (x, w, np.zeros((2, 12, *wanted.shape[2:]), "f"), [0.0], [0.0] * 3))
    helpers.assert_close(OPERATORS["torchvision.deform_conv2d"](*given, 1, 2, 1, 0, 1, 1, 1, 1, False), wanted)
