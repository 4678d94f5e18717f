import copy
import datetime as dt
import functools
import importlib
import os
import subprocess
import sys
import threading
import tracemalloc
from textwrap import dedent

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.special
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from dstack.cache.fingerprint import Unfingerprintable, fingerprint

GRID = np.arange(12.0).reshape(4, 3)
LABELS = [0, 1, 0, 1]


def distinct_values():
    frame = pd.DataFrame(GRID, columns=list("abc"))
    days = pd.date_range("2020-01-01", periods=2)
    with sklearn.config_context(enable_metadata_routing=True):
        requests = [Ridge().set_fit_request(sample_weight=how) for how in (True, False, "w")]
    # fmt: off
    return [
        None, 0, 1, 1.0, True, "1", b"1", 0.0, -0.0, [], (), {}, set(), [1], (1,), {1}, [[1]],
        ["a", "b"], ["ab"], ["ab", ""], ["\ud800"], {"a": 1}, {"a": 2}, {"b": 1}, range(2), ...,
        np.float32(1), np.float64(1), np.str_("1"), np.array(1.0), np.float32, np.dtype("f4"),
        GRID, GRID + np.eye(4, 3), GRID.astype("f4"), GRID.view("i8"), GRID.reshape(3, 4),
        np.asfortranarray(GRID), GRID[::2], GRID[::-1], GRID[:, 0], GRID[:0],
        np.ma.masked_less(GRID, 1), np.ma.masked_less(GRID, 2), days.to_numpy(),
        *(np.array(items, object) for items in (["a", "b-c"], ["a-b", "c"], [1, None], ["1", None],
                                                [1, np.nan], [1, dt.date(2020, 1, 1)])),
        np.zeros(2, "i1,f8"), np.ones(2, "i1,f8"), np.zeros(2, [("a", "i1"), ("b", "f8")]),
        sparse.csr_matrix(GRID), sparse.csr_array(GRID), sparse.csc_array(GRID),
        sparse.csr_array(GRID * 2), sparse.coo_array(GRID), sparse.lil_array(GRID),
        frame, frame.rename(columns={"a": "z"}), frame.astype({"a": "f4"}), frame[::-1], frame.a,
        frame.set_axis([1, 2, 3, 4]), frame.set_index(["a", "b"]), frame.a.rename("z"),
        *(pd.Series([1, None], dtype=kind) for kind in ("Int64", "Int32", "f8", "int64[pyarrow]",
                                                        "Sparse[float]")),
        pd.Series([None, 1], dtype="Int64"), pd.Series([2**60, None], dtype="Int64"),
        pd.Series([2**60 + 1, None], dtype="Int64"),
        *(pd.Series(["a", last], dtype=kind) for kind in (object, "string", "category")
          for last in ("b", "c", None)),
        pd.Series(pd.Categorical(["a", "b"], ["b", "a"])),
        pd.Series(pd.Categorical(["a", "b"], ordered=True)),
        pd.Series(days), pd.Series(days.tz_localize("UTC")), pd.Series(days.tz_localize("CET")),
        pd.Series(days.to_period("D")), pd.Series(pd.cut([1, 2], 2)),
        *(make({name: items}) for make in (pl.DataFrame, pa.table) for name in "ab"
          for items in ([1, None], [None, 1], [1.0, None], [1.0, np.nan], ["a", None], ["b", None],
                        [[1], [2]], [[1], [3]], [True, None], [dt.date(2020, 1, 1), None],
                        [dt.datetime(2020, 1, 1), None])),
        pl.Series(["a"], dtype=pl.Enum(["a", "b"])), pl.Series(["a"], dtype=pl.Enum(["a", "c"])),
        pa.array(["a"]).dictionary_encode(), pa.array(["b"]).dictionary_encode(),
        np.random.RandomState(0), np.random.RandomState(1), np.random.default_rng(0),
        Ridge, Ridge(), Ridge(alpha=2), *requests, Ridge().fit(GRID, LABELS),
        StandardScaler(), StandardScaler().set_output(transform="pandas"),
        make_pipeline(StandardScaler(), Ridge()), make_pipeline(StandardScaler(), Ridge(alpha=2)),
        *(FrozenEstimator(model.fit(X, LABELS)) for X in (GRID, GRID * 2) for model in (
            LogisticRegression(), RandomForestClassifier(2, random_state=0))),
        np.log, np.log1p, np.mean, scipy.special.expit, str.lower, str.upper, len, "a".join,
        "b".join, functools.partial(np.round, decimals=1), functools.partial(np.round, decimals=2),
        lambda x: x + 1, lambda x: x + 2, FunctionTransformer(np.log),
    ]
    # fmt: on


def test_values_that_differ_have_different_fingerprints():
    seen = {}
    for value in distinct_values():
        digest = fingerprint(value)
        assert digest not in seen, (value, seen[digest])
        seen[digest] = value


@pytest.mark.slow
def test_another_process_with_another_hash_seed_agrees():
    code = (
        f"from {__name__} import *;print(*map(fingerprint, [*distinct_values(), set('abcdefg')]))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == [fingerprint(v) for v in [*distinct_values(), set("gfedcba")]]


nested = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([0.0, 1.0, "", "a", b"a"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from("ab"), inner)
    ),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(nested, nested)
def test_nested_values_match_exactly_when_they_read_the_same(one, other):
    assert (fingerprint(one) == fingerprint(other)) == (repr(one) == repr(other))
    assert fingerprint([one, one]) == fingerprint([one, copy.deepcopy(one)])


def test_storage_details_do_not_count():
    assert fingerprint(GRID[::2]) == fingerprint(GRID[::2].copy())
    assert fingerprint(pa.chunked_array([[0, 1], [2]])[1:]) == fingerprint(pa.array([1, 2]))
    assert fingerprint(pl.concat([pl.Series([1]), pl.Series([2])])) == fingerprint(
        pl.Series([1, 2])
    )


@pytest.mark.parametrize("make", [np.array, list, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("kind", [int, str])
def test_the_last_cell_of_a_long_column_counts(make, kind):
    items = [kind(1)] * 40_000
    assert fingerprint(make([*items, kind(1)])) != fingerprint(make([*items, kind(2)]))


def test_large_arrays_are_not_copied():
    X = np.zeros((4000, 1000))
    values = X, X.T, X[:, ::2], pd.DataFrame(X, copy=False)
    tracemalloc.start()
    fingerprint(*values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 8


@pytest.mark.parametrize("module", ["xgboost.XGBClassifier", "catboost.CatBoostClassifier"])
def test_other_libraries_models_are_told_apart_by_parameter(module):
    library, name = module.split(".")
    cls = getattr(pytest.importorskip(library), name)
    assert fingerprint(cls(max_depth=2)) == fingerprint(cls(max_depth=2))
    assert fingerprint(cls(max_depth=2)) != fingerprint(cls(max_depth=3))


def test_clones_match_whatever_became_of_the_original():
    with sklearn.config_context(enable_metadata_routing=True):
        model = HistGradientBoostingClassifier(max_iter=1).set_fit_request(sample_weight=True)
    before = fingerprint(clone(model))
    model.fit(GRID, LABELS)
    assert fingerprint(clone(model)) == before != fingerprint(model)


def test_a_librarys_version_counts(monkeypatch):
    before = fingerprint(Ridge())
    monkeypatch.setattr(sklearn, "__version__", "99")
    assert fingerprint(Ridge()) != before


SCRIPT = """
import dataclasses, enum, functools, logging, re, typing
import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
T = typing.TypeVar("T")
LOG = logging.getLogger("mine")
SCALE = 101
LIMIT = 102
TABLE = np.array([103])
WORD = re.compile("104")
class Mode(enum.Enum):
    FAST = 105
class Pair(typing.NamedTuple):
    left: int = 106
@dataclasses.dataclass
class Options(typing.Generic[T]):
    depth: int = 107
    sizes: list = dataclasses.field(default_factory=lambda: [108])
@functools.lru_cache
def remembered():
    return 109
def even(n):
    return n == 110 or odd(n - 1)
def odd(n, step=111, *, stop=112):
    return even(n - step) + 113
def adder(n):
    return lambda x: x + n
add = adder(114)
@functools.wraps(np.mean)
def mean(x):
    return 115
class Base(TransformerMixin, BaseEstimator):
    power = 116
    def transform(self, X):
        return [x * SCALE for x in X] + X.query("a > @LIMIT") + 117
class Model(Base):
    def fit(self, X, y, sample_weight=None):
        LOG.info(super().fit, TABLE, WORD, Mode.FAST, Pair(), Options(), remembered(), add, mean)
        return even(118)
    @property
    def a(self):
        return 119
    @staticmethod
    def b():
        return 120
    @functools.cached_property
    def c(self):
        return 121
UNUSED = 999
"""


def model_of(source, filename="script.py"):
    namespace = {"__name__": "__main__"}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["Model"]()


@pytest.mark.parametrize("number", range(101, 122))
def test_an_edit_anywhere_in_the_users_code_counts(number):
    edited = SCRIPT.replace(str(number), "7")
    assert fingerprint(model_of(edited)) != fingerprint(model_of(SCRIPT))


def test_moving_copying_and_unrelated_edits_do_not_count():
    moved = model_of("\n\n# A comment\n" + SCRIPT.replace("999", "7"), "other.py")
    assert fingerprint(copy.deepcopy(moved)) == fingerprint(model_of(SCRIPT))


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Write modules, and return the fingerprint of `mine.use` from a fresh import."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(dedent(source))
        importlib.invalidate_caches()
        try:
            return fingerprint(importlib.import_module("mine").use)
        finally:
            for name in sources:
                sys.modules.pop(name, None)

    return load


@pytest.mark.parametrize(
    "mine",
    [
        "import helpers\ndef use(): return helpers.scale()",
        "import helpers\ndef use(name): return getattr(helpers, name)()",
        "from helpers import scale\ndef use(): return scale()",
        "def use():\n import helpers\n return helpers.scale()",
        "def use():\n from helpers import scale\n return scale()",
    ],
)
def test_an_edit_in_another_of_the_users_modules_counts(load, mine):
    first, again, edited = (
        load(mine=mine, helpers=f"__version__ = '1'\ndef scale(): return {n}") for n in (1, 1, 2)
    )
    assert first == again != edited


def test_a_package_reinstalled_from_a_folder_counts_though_its_version_is_the_same(tmp_path):
    info = tmp_path / "mine-1.0.dist-info"
    info.mkdir()
    (info / "direct_url.json").write_text("{}")
    (tmp_path / "mine.py").write_text("def use(): pass")
    code = "import mine, dstack.cache.library_versions as p; print(p.release('mine'))"
    releases = []
    for digest in "ab":
        (info / "RECORD").write_text(f"mine.py,sha256={digest},15\n")
        releases.append(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert releases[0].startswith(b"mine-1.0") and releases[0] != releases[1]


@pytest.mark.parametrize(
    "value",
    [
        threading.Lock(),
        (n for n in range(2)),
        da.ones(3),
        pl.LazyFrame({"a": [1]}),
        np.frompyfunc(abs, 1, 1),
        lambda name: globals()[name],
        lambda text: eval(text),
        lambda name: importlib.import_module(name),
        TfidfVectorizer(input="filename"),
    ],
)
def test_what_cannot_be_looked_into_is_refused(value):
    with pytest.raises(Unfingerprintable):
        fingerprint(FunctionTransformer(kw_args={"value": value}))
