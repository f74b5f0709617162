"""Reads safetensors files and both formats of `torch.save`, without torch and without running code.

The format is detected from the content. Tensors become `StoredTensor`, and objects of any other
class become `relightbench.io.pickles.Placeholder`.
"""

import io
import math
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from relightbench.errors import RelightbenchError
from relightbench.io.pickles import PickleParser, Placeholder

# Compression, broadcast strides and shared storages let a small file describe large tensors.
MAX_EXPANSION_FACTOR = 16
MAX_EXTRA_BYTES = 1 << 30
MAX_DIMENSION_COUNT = 32

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C

# torch dtype, NumPy type code, torch storage class, safetensors dtype. A dtype that NumPy lacks is
# held as unsigned integers of the same width.
_DTYPES = (
    ("float64", "f8", "DoubleStorage", "F64"),
    ("float32", "f4", "FloatStorage", "F32"),
    ("float16", "f2", "HalfStorage", "F16"),
    ("bfloat16", "u2", "BFloat16Storage", "BF16"),
    ("int64", "i8", "LongStorage", "I64"),
    ("int32", "i4", "IntStorage", "I32"),
    ("int16", "i2", "ShortStorage", "I16"),
    ("int8", "i1", "CharStorage", "I8"),
    ("uint64", "u8", None, "U64"),
    ("uint32", "u4", None, "U32"),
    ("uint16", "u2", None, "U16"),
    ("uint8", "u1", "ByteStorage", "U8"),
    ("bool", "b1", "BoolStorage", "BOOL"),
    ("complex128", "c16", "ComplexDoubleStorage", None),
    ("complex64", "c8", "ComplexFloatStorage", "C64"),
    ("complex32", "u4", None, None),
    ("float8_e4m3fn", "u1", None, "F8_E4M3"),
    ("float8_e4m3fnuz", "u1", None, "F8_E4M3FNUZ"),
    ("float8_e5m2", "u1", None, "F8_E5M2"),
    ("float8_e5m2fnuz", "u1", None, "F8_E5M2FNUZ"),
    ("float8_e8m0fnu", "u1", None, "F8_E8M0"),
)
_NUMPY_DTYPES = {dtype: np.dtype(code) for dtype, code, _, _ in _DTYPES}
_SAFETENSORS_DTYPES = {name: dtype for dtype, _, _, name in _DTYPES if name}
_STORAGE_DTYPES = {name: dtype for dtype, _, name, _ in _DTYPES if name} | {
    "UntypedStorage": "uint8",
    "QUInt8Storage": "uint8",
    "QInt8Storage": "int8",
    "QInt32Storage": "int32",
}


class CheckpointError(RelightbenchError):
    """A file is not a readable checkpoint."""


@dataclass(eq=False)
class _Storage:
    dtype: str
    byte_count: int
    data: bytes = field(default=b"", repr=False)  # Set once the pickle has been parsed.
    byte_order: str = "<"


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor in a checkpoint, with its bounds checked.

    `torch.from_numpy(tensor.to_array()).view(getattr(torch, tensor.dtype))` converts it to torch.

    Attributes:
        dtype: The name of the torch dtype, such as `float32` or `bfloat16`.
        shape: The size of each dimension.
    """

    dtype: str
    shape: tuple[int, ...]
    _storage: _Storage = field(repr=False)
    _offset: int = field(repr=False)  # in elements, as are the strides
    _strides: tuple[int, ...] = field(repr=False)

    def to_array(self) -> NDArray[Any]:
        """Return a writable C-contiguous copy, as raw bits if NumPy lacks the dtype."""
        dtype = _NUMPY_DTYPES[self.dtype]
        if 0 in self.shape:
            return np.empty(self.shape, dtype)
        view: NDArray[Any] = np.ndarray(
            self.shape,
            dtype.newbyteorder("<" if self._storage.byte_order == "<" else ">"),
            buffer=self._storage.data,
            offset=self._offset * dtype.itemsize,
            strides=[
                stride * dtype.itemsize if size > 1 else 0
                for size, stride in zip(self.shape, self._strides, strict=True)
            ],
        )
        return view.astype(dtype, order="C")

    def to_float32(self) -> NDArray[np.float32]:
        """Return a C-contiguous float32 copy.

        Raises:
            CheckpointError: The dtype is complex or an 8-bit float.
        """
        if self.dtype == "bfloat16":
            bits = self.to_array().astype(np.uint32)
            bits <<= 16
            return bits.view(np.float32)
        if self.dtype.startswith(("complex", "float8")):
            raise CheckpointError(f"a tensor of dtype {self.dtype} cannot be read as float32")
        return self.to_array().astype(np.float32, copy=False)


def read_checkpoint(path: Path) -> Any:
    """Read everything that a checkpoint holds.

    Args:
        path: A safetensors file, or a file from `torch.save` of torch 0.2 or later.

    Returns:
        The saved object, made of dicts, lists, tuples, scalars, `StoredTensor` and `Placeholder`.
        A state dict is an `OrderedDict` with its `_metadata` attribute. Sparse, quantised and meta
        tensors are placeholders. Objects may be shared and may form cycles.

    Raises:
        CheckpointError: `path` is not a file, is damaged, or exceeds a size limit.
        OSError: `path` cannot be opened.
    """
    if not path.is_file():
        raise CheckpointError(f"{path} is not a file")
    max_bytes = path.stat().st_size * MAX_EXPANSION_FACTOR + MAX_EXTRA_BYTES
    with path.open("rb") as file:
        header = file.read(64)
        file.seek(0)
        try:
            if header[8:9] == b"{":
                return _read_safetensors(file.read())
            if header.startswith(b"PK\x03\x04"):
                return _read_zip(file, max_bytes)
            if _LEGACY_MAGIC_NUMBER.to_bytes(10, "little") in header:
                return _read_legacy(io.BytesIO(file.read()), max_bytes)
        except (ValueError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"{path} is damaged: {error}") from error
    raise CheckpointError(f"{path} {_describe_unknown_format(header)}")


def _describe_unknown_format(header: bytes) -> str:
    if not header:
        return "is empty"
    if header.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not a checkpoint; run `git lfs pull`"
    if header.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page, not a checkpoint; download the file again"
    return "is damaged, or is neither a safetensors file nor a file from torch.save"


def _read_safetensors(data: bytes) -> dict[str, StoredTensor]:
    tensors = {}
    entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    for name, entry in sorted(entries, key=lambda item: item[0]):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise ValueError(f"tensor {name!r} has the unsupported dtype {entry['dtype']}")
        dtype = _SAFETENSORS_DTYPES[entry["dtype"]]
        shape = _validate_shape(entry["shape"])
        strides = tuple(math.prod(shape[index + 1 :]) for index in range(len(shape)))
        storage = _Storage(dtype, len(entry["data"]), entry["data"])
        tensors[name] = _build_tensor(storage, dtype, 0, shape, strides)
    return tensors


def _read_zip(file: IO[bytes], max_bytes: int) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            return _read_zip_records(archive, max_bytes)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        OverflowError,
        RuntimeError,
    ) as error:
        raise ValueError(f"its zip archive is truncated or corrupt ({error})") from error


def _read_zip_records(archive: zipfile.ZipFile, max_bytes: int) -> Any:
    records = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in records:
        raise ValueError("it is a zip archive without data.pkl; if it holds a checkpoint, unzip it")
    if sum(member.file_size for member in records.values()) > max_bytes:
        raise ValueError(f"its records exceed the limit of {max_bytes:,} bytes for its size")

    def read_record(name: str) -> bytes:
        member = records.get(name)
        if member is None or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"the record {name[:100]!r} is missing or unreadable")
        if getattr(member, "CRC", None) == 0:  # Saved after `set_crc32_options(False)`.
            del member.CRC
        with archive.open(member) as stream:
            return stream.read(member.file_size)

    is_big_endian = "byteorder" in records and read_record("byteorder") == b"big"
    parser = _TorchParser(max_bytes)
    content = parser.parse(io.BytesIO(read_record("data.pkl")))
    for key, storage in parser.storages.items():
        _set_storage_data(storage, read_record(f"data/{key}"))
        storage.byte_order = ">" if is_big_endian else "<"
    return content


def _read_legacy(stream: io.BytesIO, max_bytes: int) -> Any:
    """Read the format of torch before 1.6: five pickles, then each storage's length and data."""
    parser = _TorchParser(max_bytes)
    _magic_number, _version, _system, content, keys = (parser.parse(stream) for _ in range(5))
    has_string_keys = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not has_string_keys or sorted(keys) != sorted(parser.storages):
        raise ValueError("its list of storages does not match its tensors")
    for key in keys:
        storage = parser.storages[key]
        element_count = int.from_bytes(stream.read(8), "little")
        if element_count * _NUMPY_DTYPES[storage.dtype].itemsize != storage.byte_count:
            raise ValueError("it is truncated, or a storage has the wrong length")
        _set_storage_data(storage, stream.read(storage.byte_count))
    return content


def _set_storage_data(storage: _Storage, data: bytes) -> None:
    if len(data) != storage.byte_count:
        raise ValueError(f"a storage has {len(data)} bytes, expected {storage.byte_count}")
    storage.data = data


@dataclass(frozen=True, eq=False)
class _StorageView:
    """A reference to a storage. Before torch 0.4.1 it could start at a nonzero element offset."""

    storage: _Storage
    offset: int


class _TorchParser(PickleParser):
    """Interprets the storages and tensors in a pickle from `torch.save`."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self.storages: dict[str, _Storage] = {}
        self._max_bytes = max_bytes
        self._tensor_bytes = 0

    def load_persistent_id(self, identifier: Any) -> Any:
        if identifier[0] == "module":  # The legacy format stores a module's class with its source.
            return identifier[1]
        _, storage_class, key, _device, element_count, *view = identifier[:6]
        dtype = _STORAGE_DTYPES.get(storage_class.name[-100:].rpartition(".")[2])
        if dtype is None or not isinstance(key, str):
            raise ValueError(f"it has an unsupported storage, {storage_class.name[:100]!r}")
        byte_count = _validate_size(element_count) * _NUMPY_DTYPES[dtype].itemsize
        if byte_count > self._max_bytes:
            raise ValueError(f"a storage of {byte_count:,} bytes cannot fit in the file")
        storage = self.storages.setdefault(key, _Storage(dtype, byte_count))
        return _StorageView(storage, _validate_size(view[0][1]) if view and view[0] else 0)

    def build_object(self, name: str, arguments: tuple[Any, ...]) -> Any:
        if (
            name == "torch._tensor._rebuild_from_type_v2"
        ):  # A subclass, or a tensor with attributes.
            name, arguments = arguments[0].name, arguments[2]
        match name:
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return arguments[0]
            case "torch.nn.parameter.Parameter" if arguments:  # before torch 1.0
                return arguments[0]
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                dtype = arguments[0].storage.dtype
                has_conjugate_or_negative_bit = any(arguments[6:7])
            case "torch._utils._rebuild_tensor_v3":
                dtype = arguments[6].name.removeprefix("torch.")
                has_conjugate_or_negative_bit = any(arguments[7:8])
            case _:
                return super().build_object(name, arguments)
        if has_conjugate_or_negative_bit or dtype not in _NUMPY_DTYPES:
            return Placeholder(name, arguments)
        view, offset, shape, strides = arguments[:4]
        offset = view.offset + _validate_size(offset)
        tensor = _build_tensor(
            view.storage, dtype, offset, _validate_shape(shape), _validate_shape(strides)
        )
        self._tensor_bytes += math.prod(tensor.shape) * _NUMPY_DTYPES[dtype].itemsize
        if self._tensor_bytes > self._max_bytes:
            raise ValueError(
                f"its tensors exceed the limit of {self._max_bytes:,} bytes for its size"
            )
        return tensor


def _validate_size(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 56:
        raise ValueError("a size, stride or offset is not a non-negative integer below 2**56")
    return value


def _validate_shape(values: Any) -> tuple[int, ...]:
    if isinstance(values, Placeholder) and values.name == "torch.Size" and values.arguments:
        values = values.arguments[0]
    if len(values) > MAX_DIMENSION_COUNT:
        raise ValueError(f"a tensor has {len(values)} dimensions; at most {MAX_DIMENSION_COUNT}")
    return tuple(map(_validate_size, values))


def _build_tensor(
    storage: _Storage, dtype: str, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> StoredTensor:
    if len(shape) != len(strides):
        raise ValueError(f"a tensor has shape {shape} and strides {strides}")
    _validate_size(math.prod(size for size in shape if size))
    last_index = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if 0 not in shape and (last_index + 1) * _NUMPY_DTYPES[dtype].itemsize > storage.byte_count:
        raise ValueError(
            f"a tensor with shape {shape}, strides {strides} and offset {offset} exceeds its "
            f"storage of {storage.byte_count} bytes"
        )
    return StoredTensor(dtype, shape, storage, offset, strides)
