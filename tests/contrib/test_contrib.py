import ctypes
import os

import numpy as np
import pytest

import tensorsched as ts
from tensorsched import te
from tensorsched.contrib import cblas, cc, nvcc, utils
from tensorsched.contrib.pickle_memoize import memoize


def test_what_each_compute_version_has():
    features = (nvcc.have_fp16, nvcc.have_int8, nvcc.have_tensorcore, nvcc.have_bf16)
    versions = ("5.2", "5.3", "6.0", "6.1", "7.0", "8.0", "10.0")
    assert [sum(has(version) for has in features) for version in versions] == [0, 1, 1, 2, 3, 4, 4]
    with pytest.raises(ts.TVMError, match=r"such as '8\.0'"):
        nvcc.have_fp16("sm_80")


def test_a_temporary_folder_lasts_as_long_as_its_object():
    temp = utils.tempdir()
    (temp / "a.txt").write_text("a")
    path = temp.relpath("a.txt")
    assert temp.listdir() == ["a.txt"] and os.path.exists(path)
    del temp
    assert not os.path.exists(os.path.dirname(path))


def test_a_temporary_folder_never_adopts_an_existing_one(tmp_path):
    with pytest.raises(FileExistsError):
        utils.tempdir(tmp_path)
    with utils.tempdir(tmp_path / "new") as temp:
        assert temp.listdir() == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not ts.testing.device_enabled("c"), reason="needs a C compiler")
def test_create_shared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-odd name.c").write_text("int answer(void) { return ANSWER; }")
    cc.create_shared("answer.so", "-odd name.c", ["-DANSWER=42"])
    assert ctypes.CDLL(tmp_path / "answer.so").answer() == 42
    with pytest.raises(ts.TVMError, match="ANSWER"):
        cc.create_shared("answer.so", ["-odd name.c"])


@pytest.mark.parametrize("transposed", [False, True])
def test_cblas_matmul(transposed):
    a, b = np.random.default_rng(0).random((2, 3, 5), "float32")
    a, b = (a, b.T.copy()) if transposed else (a, b.reshape(5, 3))
    A, B = te.placeholder(a.shape), te.placeholder(b.shape)
    C = cblas.matmul(A, B, transposed, transposed) + 1.0
    expected = (a.T @ b.T if transposed else a @ b) + 1
    c = np.zeros_like(expected)
    ts.build(te.create_schedule(C.op), [A, B, C])(a, b, c)
    np.testing.assert_allclose(c, expected, rtol=1e-6)


class TestMemoize:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("TENSORSCHED_CACHE_DIR", str(tmp_path))
        return tmp_path / "memoize"

    def noise(self, size, key="../noise"):
        """A function that gives a new result whenever it really runs."""
        return memoize(key)(lambda scale=1: os.urandom(size * scale))

    def test_results_are_found_by_key_arguments_and_closure(self, folder):
        first = self.noise(8)()
        assert self.noise(8)() == first != self.noise(8, "other")()
        assert (len(self.noise(9)()), len(self.noise(8)(scale=2))) == (9, 16)
        assert memoize("../noise")(lambda: "other code")() == "other code"
        assert os.listdir(folder.parent) == ["memoize"] and folder.stat().st_mode & 0o777 == 0o700

    @pytest.mark.parametrize(
        "damage", [lambda x: b"", lambda x: x[:-3], lambda x: x[:-4] + bytes([x[-4] ^ 1]) + x[-3:]]
    )
    def test_a_damaged_entry_is_made_again(self, folder, damage):
        first = self.noise(8)()
        (entry,) = folder.iterdir()
        entry.write_bytes(damage(entry.read_bytes()))
        second = self.noise(8)()
        assert second[:4] != first[:4] and self.noise(8)() == second

    def test_a_function_with_slices_is_remembered(self, folder):
        corner = memoize("corner")(lambda: np.random.rand(3, 3)[1:, :2].tolist()[:1])
        assert corner() == corner()

    def test_a_tilde_in_the_folder_stands_for_home(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("TENSORSCHED_CACHE_DIR", "~/kept")
        self.noise(8)()
        assert os.listdir(tmp_path) == ["kept"]

    def test_what_cannot_be_pickled_is_not_remembered(self):
        assert memoize("call")(lambda function: function())(lambda: 3) == 3
        assert memoize("make")(lambda: lambda: 4)()() == 4

    def test_a_folder_that_others_can_write_is_refused(self, folder):
        folder.mkdir()
        folder.chmod(0o777)
        with pytest.raises(ts.TVMError, match="open to other users"):
            self.noise(8)()
