"""`allsum solve`, its files, and the example."""

import bz2
import gzip
import json
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from linalg.systems import distance, gaussian, normal, ridge, shared, shared_file
from scipy import io, sparse

from allsum import InputError
from allsum.cli import main, solve
from allsum.linalg import files

BANNER = "%%MatrixMarket matrix coordinate real general\n"
TEXT = BANNER + "% A comment\n3 2 3\n1 1 1.5\n2 2 -2e3\n3 1 4\n"
MATRIX = [[1.5, 0], [0, -2000], [4, 0]]


def dense(array):
    return array.toarray() if sparse.issparse(array) else np.asarray(array)


def load(tmp_path, content):
    path = tmp_path / "a.mtx"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return dense(files.load(path, "A"))


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, x = gaussian(30, 8)
    io.mmwrite("a.mtx", sparse.coo_array(a))
    io.mmwrite("b.mtx", b[:, None])
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.save("row.npy", b[None])
    np.savez("both.npz", A=a, b=b)
    sparse.save_npz("a.npz", sparse.csc_array(a))
    sparse.save_npz("b.npz", sparse.coo_array(b[:, None]))
    return x


@pytest.mark.parametrize(
    ("a", "b", "output"),
    [
        ("a.mtx", "b.mtx", "x.mtx"),
        ("a.npy", "b.npy", "x.npy"),
        ("a.npz", "b.npz", "x.mtx.gz"),
        ("both.npz", "both.npz", "x.npz"),
        ("a.mtx", "row.npy", "x.npy"),
    ],
)
def test_files_in_and_out(system, capsys, a, b, output):
    assert main(["solve", a, b, "-o", output, "--json", "--rtol", "1e-12"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["converged"] is True
    assert printed["residual"] <= 1e-12 < printed["sweeps"]
    saved = io.mmread(output)[:, 0] if "mtx" in output else np.load(output)
    assert distance(saved["x"] if output == "x.npz" else saved, system) < 1e-10
    assert main(["solve", a, b, "--x0", output, "--maxiter", "0"]) == 0


def test_exit_statuses(system, capsys):
    assert main(["solve", "a.mtx", "b.mtx", "--lower", "0", "-o", "x.npy"]) == 0
    assert "least-squares" in capsys.readouterr().out
    assert np.load("x.npy").min() == 0
    assert main(["solve", "a.mtx", "b.mtx", "--maxiter", "1"]) == 1
    assert (
        main(["solve", "a.mtx", "b.mtx", "--lower", "-1e3", "--upper", "-.5", "-o", "x.npy"]) == 0
    )
    assert np.load("x.npy").max() == -0.5
    before = Path("b.mtx").read_bytes()
    for wrong in (["a.mtx", "x.npy"], ["gone.mtx", "b.mtx"], [".", "b.mtx"]):
        assert main(["solve", *wrong]) == 2
    for output in ("./b.mtx", "gone/x.mtx", "."):
        assert main(["solve", "a.mtx", "b.mtx", "-o", output]) == 2
    assert Path("b.mtx").read_bytes() == before


def test_progress_goes_to_stderr(system, capsys, monkeypatch):
    class Screen:
        def isatty(self):
            return False

        def write(self, text):
            if "residual about" in text:
                raise KeyboardInterrupt

        def flush(self):
            pass

    monkeypatch.setattr(solve, "_LOG_PERIOD_S", 0)
    monkeypatch.setattr(sys, "stderr", Screen())
    endless = ["--method", "uniform", "--lower", "0", "--maxiter", "1e12"]
    assert main(["solve", "a.npy", "b.npy", "-o", "x.npy", *endless]) == 130
    assert not capsys.readouterr().out
    assert not Path("x.npy").exists()


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("form", [np.asarray, sparse.coo_array])
def test_what_scipy_writes(tmp_path, symmetry, form):
    a = gaussian(5, 5)[0]
    a = {"general": a[:3], "symmetric": a + a.T, "skew-symmetric": a - a.T}[symmetry]
    io.mmwrite(tmp_path / "a.mtx", form(a), symmetry=symmetry)
    np.testing.assert_allclose(dense(files.load(tmp_path / "a.mtx", "A")), a, rtol=1e-15)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("form", [np.asarray, sparse.coo_array])
def test_complex_files(tmp_path, symmetry, form):
    a = normal(np.random.default_rng(0), (5, 5), True)
    image = {"general": 0, "symmetric": a.T, "skew-symmetric": -a.T, "hermitian": a.T.conj()}
    a = a + image[symmetry]
    io.mmwrite(tmp_path / "a.mtx", form(a), symmetry=symmetry)
    np.testing.assert_allclose(dense(files.load(tmp_path / "a.mtx", "A")), a, rtol=1e-15)


def test_a_hermitian_diagonal_is_real(tmp_path):
    with pytest.raises(InputError, match="entry 2 2 is not real"):
        load(tmp_path, "%%MatrixMarket matrix coordinate complex hermitian\n2 2 1\n2 2 1 1\n")


@pytest.mark.parametrize("rows", [1, 12])
def test_a_damped_complex_system_with_several_columns(tmp_path, monkeypatch, capsys, rows):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    a, b = normal(rng, (rows, 5), True), normal(rng, (rows, 3), True)
    io.mmwrite("a.mtx", sparse.coo_array(a))
    io.mmwrite("b.mtx", b)
    command = ["solve", "a.mtx", "b.mtx", "--damp", "0.5"]
    assert main([*command, "-o", "x.mtx", "--json"]) == 0
    columns = json.loads(capsys.readouterr().out)["columns"]
    assert [column["status"] for column in columns] == ["least_squares"] * 3
    assert distance(io.mmread("x.mtx"), ridge(a, b, 0.5)) < 1e-6
    assert main([*command, "--x0", "x.mtx"]) == 0
    assert "3 of 3 solved" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["young1c", "ash219", "494_bus", "Ragusa16", "lp_e226", "well1033_rhs1"]
)
def test_the_collections_files(name):
    np.testing.assert_array_equal(dense(files.load(shared_file(name), "A")), dense(shared(name)))


VARIANTS = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "latin-1": TEXT.replace("comment", "r\xe9sum\xe9").encode("latin-1"),
    "crlf": TEXT.replace("\n", "\r\n") + "\x1a",
    "cr": TEXT.replace("\n", "\r"),
    "capitals": TEXT.upper(),
    "tabs": TEXT.replace(" ", "\t"),
    "blank lines": "\n" + TEXT.replace("\n", " \n\n"),
    "title": "My matrix\n" + TEXT,
    "unended": TEXT.strip(),
    "fortran": TEXT.replace("-2e3", "-2.0D+03"),
    "remarks": TEXT.replace("1.5", "1.5 % first\n% more"),
    "called integer": TEXT.replace("real", "integer"),
    "unsigned": TEXT.replace("real", "unsigned-integer"),
    "gzip": gzip.compress(TEXT.encode(), mtime=0),
    "bzip2": bz2.compress(TEXT.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_files_as_people_save_them(tmp_path, name):
    assert load(tmp_path, VARIANTS[name]).tolist() == MATRIX


DAMAGED = {
    "empty": "",
    "Matrix Market": "1 2\n3 4\n",
    "size is missing": BANNER,
    "real part, imaginary part": TEXT.replace("real", "complex"),
    "line 1 needs": TEXT.replace("general", "genral"),
    "line 3 must": TEXT.replace("3 2 3", "3 -2 3"),
    "cut off": TEXT[:-6],
    "more follow": TEXT + "1 2 3\n",
    "line 4.*point for decimals": TEXT.replace("1.5", "1,5"),
    "line 4.*finite": TEXT.replace("1.5", "nan"),
    "line 4.*expected": TEXT.replace("1.5", "1.5x"),
    "line 5.*column must": TEXT.replace("2 2", "2 3"),
    "line 6.*row must": TEXT.replace("3 1 4", "0 1 4"),
    "line 6.*expected": TEXT[:-3],
    "3 by 2": TEXT.replace("general", "symmetric"),
    "both sides": BANNER.replace("general", "symmetric") + "2 2 2\n1 2 5\n2 1 5\n",
    "memory": BANNER + f"1 {10**15} 0\n",
    "of memory": BANNER + f"3 3 {10**15}\n",
    "line 2 is over": gzip.compress((BANNER + "%" * 2**21).encode(), mtime=0),
    "damaged": VARIANTS["gzip"][:-12],
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, cause):
    with pytest.raises(InputError, match=rf"a\.mtx: .*{cause}"):
        load(tmp_path, DAMAGED[cause])


def test_a_fault_far_down_has_its_line_number(tmp_path):
    lines = "1 1 0.123456789012345678\n" * 100_000
    with pytest.raises(InputError, match="line 100003,"):
        load(tmp_path, f"{BANNER}1 1 100001\n{lines}1 1 x\n")


def test_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    np.savez(tmp_path / "a.npz", np.array([{}]))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match="not safe"):
            files.load(tmp_path / name, "A")


@pytest.mark.parametrize("name", ["a.mtx", "a.npy", "a.npz"])
@pytest.mark.filterwarnings("ignore")
def test_random_damage_never_ends_in_a_traceback(system, name):
    rng, whole = np.random.default_rng(0), Path(name).read_bytes()
    for turn in range(30):
        data = bytearray(whole[: rng.integers(len(whole) - 30)] if turn % 3 == 0 else whole)
        if turn % 3:
            data[rng.integers(128 if turn % 2 else len(data))] = rng.integers(256)
        Path("damaged").write_bytes(data)
        assert main(["solve", "damaged", "b.npy"]) in ((0, 1, 2) if turn % 3 else (2,))


def test_an_archive_with_wrong_indices(system):
    with np.load("a.npz") as archive:
        np.savez("wrong.npz", **dict(archive) | {"indices": archive["indices"] + 10**6})
    assert main(["solve", "wrong.npz", "b.npy"]) == 2


def test_the_tomography_example(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tomography.py", str(tmp_path / "head.png")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/tomography.py"), run_name="__main__")
    lines = [line for line in capsys.readouterr().out.splitlines() if "image error" in line]
    free, bounded = (float(line.split("error ")[1].split("%")[0]) for line in lines)
    assert bounded < free < 20
    assert struct.unpack(">II", (tmp_path / "head.png").read_bytes()[16:24]) == (1056, 264)


def test_a_damaged_archive_cannot_write_to_the_terminal(tmp_path):
    np.savez(tmp_path / "a.npz", format="\x1b[2J", shape=[1, 1], data=[1.0], _is_array=True)
    with pytest.raises(InputError, match="damaged") as refusal:
        files.load(tmp_path / "a.npz", "A")
    assert str(refusal.value).isprintable()
