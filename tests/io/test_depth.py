"""Depth files from every NumPy release."""

import io
import pickle

import numpy as np
import pytest

from relightbench.io.depth import decode_depth


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_pickled_dictionary_equals_numpy(protocol, dtype, order):
    depth = np.random.default_rng(0).random((4, 6)).astype(dtype, order=order)
    record = np.array({"normalized_depth": depth, "ref_center_dis": np.float64(3), "mask": {1}})
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, np.lib.format.header_data_from_array_1_0(record))
    pickle.dump(record, buffer, protocol)  # NumPy 1.16 used protocol 2.
    expected = np.load(io.BytesIO(buffer.getvalue()), allow_pickle=True).item()["normalized_depth"]
    assert np.array_equal(decode_depth(buffer.getvalue()), expected.astype(np.float32))
