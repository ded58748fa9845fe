"""What int8 needs beyond the other integers."""

import numpy as np

import pumice as pm


def test_a_sum_wraps_inside_fused_code():
    x = pm.matrix(np.array([100, -100], np.int8))
    assert pm.capture(lambda x: (x + x).astype("float32"))(x).tolist() == [-56, 56]


def test_signed_and_unsigned_bytes_meet_in_int16():
    y = pm.matrix([-100], "int8") - pm.matrix([200], "uint8")
    assert (y.dtype, y.tolist()) == (np.int16, [-300])


def test_a_trace_holds_it(tmp_path):
    with pm.trace(tmp_path / "t.pmtrace", data=True):
        (pm.matrix([-100], "int8") * 2).numpy()
    assert "no wrong result" in str(pm.Trace.load(tmp_path / "t.pmtrace").check())
