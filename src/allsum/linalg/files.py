"""Reads operands from Matrix Market, `.npy` and `.npz` files, and saves answers. No pickles."""

import bz2
import gzip
import io
import os
from typing import Any

import numpy as np

from allsum.errors import InputError
from allsum.linalg import matrix_market
from allsum.linalg.csr import Array
from allsum.linalg.limits import check_size
from allsum.linalg.operands import is_sparse, to_dense
from allsum.network.documents import FilePath, encoding_of, place, show, write_bytes


def load(path: FilePath, name: str) -> Any:
    """Return the array in a file, detecting its format. `name` picks an array from a `.npz`."""
    with place(path):
        try:
            with open(path, "rb") as file:
                array = _load(file, path, name)
            check_size(array.shape, 0)
            return array
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read the file: {error.strerror or error}") from None
        except Exception as error:  # NumPy, SciPy and the decompressors raise a dozen types.
            if "pickle" in str(error) or "Python objects" in str(error):
                raise InputError(
                    "the file holds Python objects, which are not safe to load; save numbers with "
                    "numpy.save, or a sparse matrix with scipy.sparse.save_npz"
                ) from None
            raise InputError(f"the file is damaged or cut off: {str(error)!r}") from None


def load_vectors(path: FilePath, name: str, length: int) -> Any:
    """Load columns of this length, or one vector that was saved as a row."""
    array = load(path, name)
    if is_sparse(array) and array.ndim == 2 and 1 in array.shape:
        with place(path):
            array = to_dense(name, array)
    return array.T if array.ndim == 2 and array.shape[0] == 1 != length else array


def save(path: FilePath, x: Array) -> None:
    """Write x atomically, in the format of the path's extension, or else as Matrix Market."""
    ending, buffer = os.path.splitext(path)[1].lower(), io.BytesIO()
    if ending == ".npy":
        np.save(buffer, x)
    elif ending == ".npz":
        np.savez(buffer, x=x)
    else:
        text = matrix_market.format_array(x).encode()
        compressor = {".gz": gzip, ".bz2": bz2}.get(ending)
        buffer.write(compressor.compress(text) if compressor else text)
    write_bytes(path, buffer.getvalue())


def _load(file: io.BufferedReader, path: FilePath, name: str) -> Any:
    start = file.peek(8)
    if not start:
        raise InputError("the file is empty")
    if start.startswith((b"\x93NUMPY", b"PK\3\4", b"PK\5\6")):
        if not file.seekable():
            raise InputError("NumPy's formats cannot be read from a pipe")
        if start.startswith(b"PK"):
            return _load_archive(file, name)
        return np.load(path, mmap_mode="r", allow_pickle=False)
    stream: Any = file
    if start.startswith((b"\x1f\x8b", b"BZh")):
        stream = bz2.BZ2File(file) if start.startswith(b"BZh") else gzip.GzipFile(fileobj=file)
        if stream.peek(262)[257:262] == b"ustar":
            raise InputError("this is a tar archive; unpack it, and name the .mtx file within")
    with io.TextIOWrapper(stream, encoding_of(stream.peek(4096)), errors="replace") as text:
        return matrix_market.read(text)


def _load_archive(file: io.BufferedReader, name: str) -> Any:
    with np.load(file, allow_pickle=False) as archive:
        members = archive.zip.infolist()
        check_size((), sum(member.file_size for member in members))
        keys = [m.filename.removesuffix(".npy") for m in members if m.filename.endswith(".npy")]
        if not {"format", "shape", "data"} <= set(keys):
            chosen = keys if len(keys) == 1 else [k for k in keys if k.lower() == name.lower()]
            chosen = [name] if name in keys else chosen
            if len(chosen) != 1:
                raise InputError(f"expected one array, or one named {name!r}, not {show(keys)}")
            return np.asarray(archive[chosen[0]])
        check_size(tuple(archive["shape"].tolist()), 0)

    from scipy import sparse

    file.seek(0)
    return sparse.load_npz(file)
