"""The checkpoint reader, against `torch.save` and `safetensors`."""

import argparse
import io
import pickle
import random
import subprocess
import sys
import zipfile
from collections import OrderedDict
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save as save_safetensors

from relightbench.io import pickles
from relightbench.io.checkpoints import CheckpointError, StoredTensor, read_checkpoint
from relightbench.io.pickles import PickleParser, Placeholder

TORCH_FORMATS = ["zip", "legacy"]
FORMATS = [*TORCH_FORMATS, "safetensors"]
DTYPES = [
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"),
    *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool"),
]


def serialize(content, file_format, **options):
    if file_format == "safetensors":
        return save_safetensors(content)
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=file_format == "zip", **options)
    return buffer.getvalue()


def rewrite_zip(data, replacements, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(data)) as source,
        zipfile.ZipFile(buffer, "w", compression) as target,
    ):
        for name in source.namelist():
            target.writestr(name, replacements.get(name.partition("/")[2], source.read(name)))
    return buffer.getvalue()


def assert_same_tensor(stored, expected):
    actual = torch.from_numpy(stored.to_array()).view(getattr(torch, stored.dtype))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tolist() == expected.tolist()


@pytest.fixture(scope="module")
def read_bytes(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoints") / "weights.bin"

    def read(data):
        path.write_bytes(data)
        return read_checkpoint(path)

    return read


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_dtype_round_trips(read_bytes, file_format):
    values = torch.arange(6).reshape(2, 3) * 1.5
    state = {dtype: values.to(getattr(torch, dtype), copy=True) for dtype in DTYPES}
    state |= {"scalar": torch.tensor(0.5, dtype=torch.bfloat16), "empty": torch.zeros(0, 3)}
    stored = read_bytes(serialize(state, file_format))
    assert stored.keys() == state.keys()
    for name, tensor in state.items():
        assert_same_tensor(stored[name], tensor)
        if name.startswith(("complex", "float8")):
            with pytest.raises(CheckpointError, match=name):
                stored[name].to_float32()
        else:
            assert stored[name].to_float32().tolist() == tensor.float().tolist()


@st.composite
def draw_views(draw):
    """Draw tensors with arbitrary offsets and strides, zero included, on one storage."""
    storage = (torch.arange(200) / 2).to(getattr(torch, draw(st.sampled_from(DTYPES))))
    dimensions = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 15)), max_size=4)
    layouts = draw(st.lists(st.tuples(dimensions, st.integers(0, 19)), min_size=1, max_size=4))
    return [
        storage.as_strided([size for size, _ in pairs], [stride for _, stride in pairs], offset)
        for pairs, offset in layouts
    ]


@settings(max_examples=100)
@given(draw_views(), st.sampled_from(TORCH_FORMATS), st.integers(2, 5))
def test_views_of_shared_storage_equal_torch(read_bytes, views, file_format, protocol):
    stored = read_bytes(serialize(views, file_format, pickle_protocol=protocol))
    for stored_view, view in zip(stored, views, strict=True):
        assert_same_tensor(stored_view, view)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda children: (
            st.lists(children)
            | st.lists(children).map(tuple)
            | st.dictionaries(st.text() | st.integers(0, 99), children)
            | st.dictionaries(st.text(), children).map(OrderedDict)
        ),
        max_leaves=10,
    ),
    st.integers(0, 5),
)
def test_parser_equals_pickle_on_builtin_types(value, protocol):
    assert PickleParser().parse(io.BytesIO(pickle.dumps(value, protocol))) == value


class AttributeDict(dict):
    pass


@pytest.mark.parametrize("file_format", TORCH_FORMATS)
def test_foreign_objects_become_placeholders(read_bytes, file_format):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2))
    annotated = torch.ones(2)
    annotated.label = "attribute"
    content = {
        "state_dict": model.state_dict(),
        "model": model,
        "args": argparse.Namespace(learning_rate=0.1),
        "config": AttributeDict(width=4),
        "best_psnr": np.float64(20),
        "sparse": torch.eye(2).to_sparse(),
        "conjugate": torch.tensor([1j]).conj(),
        "annotated": annotated,
        "names": {"a"},
    }
    content["cycle"] = content
    stored = read_bytes(serialize(content, file_format))
    assert stored["cycle"] is stored
    assert stored["state_dict"]._metadata == model.state_dict()._metadata
    assert list(stored["state_dict"]) == list(model.state_dict())
    assert stored["args"].name == "argparse.Namespace"
    assert stored["args"].state == {"learning_rate": 0.1}
    assert stored["config"].items == {"width": 4}
    for key in ("best_psnr", "sparse", "conjugate", "names"):
        assert isinstance(stored[key], Placeholder)
    assert_same_tensor(stored["annotated"], annotated)
    convolution = stored["model"].state["_modules"]["0"]
    assert_same_tensor(convolution.state["_parameters"]["weight"], model[0].weight)


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("file_format", TORCH_FORMATS)
def test_functions_in_the_file_are_not_called(read_bytes, tmp_path, file_format):
    marker = tmp_path / "marker"
    data = serialize({"hook": FileCreator(marker), "weight": torch.ones(1)}, file_format)
    assert read_bytes(data)["weight"].to_float32() == 1
    assert not marker.exists()
    pickle.loads(pickle.dumps(FileCreator(marker)))
    assert marker.exists()


def test_python_2_checkpoints_equal_torch_and_need_no_torch_import():
    paths = sorted(distribution("lpips").locate_file("lpips/weights").rglob("*.pth"))
    assert len(paths) == 6
    for path in paths:
        expected = torch.load(path, "cpu", weights_only=False)
        stored = read_checkpoint(path)
        assert list(stored) == list(expected)
        for name, tensor in expected.items():
            assert_same_tensor(stored[name], tensor)
    program = (
        "import sys, pathlib; from relightbench.io.checkpoints import read_checkpoint;"
        "read_checkpoint(pathlib.Path(sys.argv[1])); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, paths[0]]).strip() == b"False"


def test_zip_variants(read_bytes):
    tensor = torch.arange(4.0)
    data = serialize(tensor, "zip")
    big_endian = {"byteorder": b"big", "data/0": tensor.numpy().astype(">f4").tobytes()}
    assert_same_tensor(read_bytes(rewrite_zip(data, big_endian)), tensor)
    assert_same_tensor(read_bytes(rewrite_zip(data, {}, zipfile.ZIP_DEFLATED)), tensor)
    torch.serialization.set_crc32_options(False)
    try:
        without_checksums = serialize(tensor, "zip")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_tensor(read_bytes(without_checksums), tensor)
    with pytest.raises(CheckpointError, match="CRC"):
        read_bytes(data.replace(tensor.numpy().tobytes(), bytes(16)))


class ForgedTensor:
    def __init__(self, *layout):
        self.layout = layout

    def __reduce__(self):
        function, (storage, *_) = torch.zeros(6).__reduce_ex__(2)
        return function, (storage, *self.layout, False, OrderedDict())


@pytest.mark.parametrize("file_format", TORCH_FORMATS)
@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ((1, (6,), (1,)), "exceeds its storage"),
        ((6, (), ()), "exceeds its storage"),
        ((0, (2, 3), (4, 1)), "exceeds its storage"),
        ((5, (2,), (-1,)), "non-negative"),
        ((-1, (1,), (1,)), "non-negative"),
        ((0, (2, 3), (1,)), "strides"),
        ((0, (2**20, 2**20), (0, 0)), "limit"),
        ((0, (1,) * 99, (1,) * 99), "99 dimensions"),
    ],
)
def test_invalid_layouts_are_rejected(read_bytes, file_format, layout, message):
    with pytest.raises(CheckpointError, match=message):
        read_bytes(serialize(ForgedTensor(*layout), file_format))


@pytest.mark.parametrize("file_format", [*FORMATS, "zip pickle"])
def test_mutated_files_load_or_raise_checkpoint_error(read_bytes, file_format):
    original = serialize(torch.nn.BatchNorm1d(2).state_dict(), file_format.split()[0])
    data = original
    if file_format == "zip pickle":  # The CRC would otherwise stop every mutation of the pickle.
        data = zipfile.ZipFile(io.BytesIO(original)).read("archive/data.pkl")
    generator = random.Random(0)
    rejected_count = 0
    for _ in range(400):
        mutated = bytearray(data)
        index = generator.randrange(len(data))
        mutated[index : index + generator.choice([0, 1, 1, 1, 4])] = generator.randbytes(1)
        if file_format == "zip pickle":
            mutated = rewrite_zip(original, {"data.pkl": bytes(mutated)})
        try:
            content = read_bytes(mutated)
        except CheckpointError:
            rejected_count += 1
            continue
        for value in content.values() if isinstance(content, dict) else ():
            if isinstance(value, StoredTensor):
                assert value.to_array().shape == value.shape
    assert 0 < rejected_count < 400


@pytest.mark.parametrize("file_format", FORMATS)
def test_truncated_files_are_rejected(read_bytes, file_format):
    data = serialize({"weight": torch.ones(9)}, file_format)
    for length in [*range(1, len(data), 7), len(data) - 1]:
        with pytest.raises(CheckpointError, match="damaged"):
            read_bytes(data[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "web page"),
    ],
)
def test_error_names_what_the_file_is(read_bytes, data, message):
    with pytest.raises(CheckpointError, match=rf"weights\.bin .*{message}"):
        read_bytes(data)


def test_parser_bounds_its_work(monkeypatch):
    assert PickleParser().parse(io.BytesIO(b"K\x07r\xff\xff\xff\xff.")) == 7  # memo index 2**32 - 1
    doubling_key = b"})" + b"2\x86" * 100 + b"K\x01s."  # Its hash would visit 2**100 tuples.
    ((key, value),) = PickleParser().parse(io.BytesIO(doubling_key)).items()
    assert (key.name, value) == ("builtins.tuple", 1)
    monkeypatch.setattr(pickles, "MAX_OPERATION_COUNT", 50)
    with pytest.raises(ValueError, match="limit of 50 operations"):
        PickleParser().parse(io.BytesIO(pickle.dumps(list(range(60)))))
