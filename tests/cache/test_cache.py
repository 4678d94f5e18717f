import os
import threading
import warnings

import joblib
import numpy as np
import pytest
import sklearn
from sklearn.linear_model import Ridge

from dstack.cache import folder as cache_module
from dstack.cache.folder import Cache, open_cache

MODEL = Ridge()


def test_a_value_comes_back_equal_and_writable(tmp_path):
    value = np.asfortranarray(np.random.default_rng(0).random((300, 100)))
    Cache(tmp_path).put("key", {"predictions": value}, MODEL)
    restored = Cache(joblib.Memory(tmp_path)).get("key", MODEL)["predictions"]
    np.testing.assert_array_equal(restored, value)
    assert restored.flags.writeable
    assert Cache(str(tmp_path)).get("other", MODEL) is None


def test_no_location_means_no_cache():
    assert open_cache(None) is None
    assert open_cache(joblib.Memory(None)) is None


def test_an_unusable_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for memory in (tmp_path / "file", True, ""):
        with pytest.raises(ValueError, match=r"memory=.*Give a"):
            open_cache(memory)


@pytest.mark.parametrize(("owner", "name"), [(sklearn, "__version__"), (cache_module, "FORMAT")])
def test_another_version_does_not_see_the_entry(tmp_path, monkeypatch, owner, name):
    Cache(tmp_path).put("key", 1, MODEL)
    monkeypatch.setattr(owner, name, "99")
    assert Cache(tmp_path).get("key", MODEL) is None


def test_any_damage_is_a_miss(tmp_path):
    cache = Cache(tmp_path)
    cache.put("key", [1.0, "text"], MODEL)
    (path,) = tmp_path.rglob("*.fit")
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.get("key", MODEL) is None


def test_an_entry_under_anothers_name_is_a_miss(tmp_path):
    cache = Cache(tmp_path)
    cache.put("a", 1, MODEL)
    cache.put("b", 2, MODEL)
    one, other = tmp_path.rglob("*.fit")
    one.replace(other)
    assert cache.get("a", MODEL) is None and cache.get("b", MODEL) is None


def test_what_cannot_be_pickled_is_one_warning_and_leaves_no_file(tmp_path):
    cache = Cache(tmp_path)
    with pytest.warns(UserWarning, match="Ridge cannot be pickled") as caught:
        cache.put("a", threading.Lock(), MODEL)
        cache.put("b", threading.Lock(), MODEL)
    assert len(caught) == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_only_old_drafts_are_swept(tmp_path):
    drafts = Cache(tmp_path).folder / "drafts"
    (drafts / "old").touch()
    (drafts / "new").touch()
    os.utime(drafts / "old", (0, 0))
    Cache(tmp_path)
    assert os.listdir(drafts) == ["new"]


def test_a_reader_never_sees_a_half_written_entry(tmp_path):
    cache, value = Cache(tmp_path), bytes(1 << 20)
    cache.put("key", value, MODEL)

    def write():
        for _ in range(20):
            Cache(tmp_path).put("key", value, MODEL)

    writers = [threading.Thread(target=write) for _ in range(2)]
    with warnings.catch_warnings(record=True) as caught:
        for writer in writers:
            writer.start()
        while any(writer.is_alive() for writer in writers):
            assert cache.get("key", MODEL) == value
    assert not caught


SCRIPT = """
from sklearn.base import BaseEstimator
FITS = []
OFFSET = 1
class Model(BaseEstimator):
    def __init__(self, first, second):
        self.first, self.second = first, second
    def fit(self):
        FITS.append(1)
        self.made_ = lambda: 5
        return self
    def predict(self):
        return self.first() + 10 * self.second() + self.made_() + OFFSET
model = Model(lambda: 1, lambda: 2)
"""


def test_a_restored_fit_uses_the_live_class_and_its_globals(tmp_path):
    earlier, later = {"__name__": "__main__"}, {"__name__": "__main__"}
    exec(SCRIPT, earlier)
    exec(SCRIPT, later)
    Cache(tmp_path).put("key", sklearn.clone(earlier["model"]).fit(), earlier["model"])
    restored = Cache(tmp_path).get("key", later["model"])
    assert type(restored) is later["Model"]
    assert restored.second is later["model"].second
    later["OFFSET"] = 100
    assert restored.predict() == 126
