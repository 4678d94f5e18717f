import matplotlib.pyplot as plt
import pytest
from sklearn.exceptions import NotFittedError

from dstack import StackingRegressor, plot
from dstack.stacking.fit.results import Fit
from tests.faulty_models import Faulty, X, y


@pytest.fixture(autouse=True)
def _off_screen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def fitted(**options):
    return StackingRegressor([("_a", Faulty()), (r"$\b$", Faulty(9))], n_jobs=1, **options).fit(
        X, y
    )


def test_each_fit_is_a_bar_and_names_stay_text():
    stack = fitted()
    ax = plot.timeline(stack)
    ax.figure.canvas.draw()
    widths = sorted(bar.get_width() for bar in ax.patches)
    assert widths == pytest.approx(sorted(fit.seconds for fit in stack.fits_))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "_a",
        r"$\b$",
        "on all rows",
    ]


def test_fits_that_overlap_on_a_worker_get_rows_of_their_own():
    stack = fitted()
    spans = [("w10", 100), ("w2", 100), ("w2", 101), ("w2", 102)]
    stack.fits_ = [Fit("a", 0, 2, worker, False, started) for worker, started in spans]
    _, own = plt.subplots()
    assert plot.timeline(stack, ax=own) is own
    bars = [(bar.get_x(), round(bar.get_center()[1])) for bar in own.patches]
    assert bars == [(0, 0), (2, 0), (1, 1), (0, 2)]
    assert [label.get_text() for label in own.get_yticklabels()] == ["w2", "w10"]


def test_a_stack_that_ran_no_fit_has_no_timeline(tmp_path):
    with pytest.raises(NotFittedError):
        plot.timeline(StackingRegressor([("a", Faulty())]))
    fitted(memory=str(tmp_path))
    with pytest.raises(ValueError, match="came from the cache"):
        plot.timeline(fitted(memory=str(tmp_path)))


def test_a_retired_models_fits_are_thin_and_named_so():
    from tests.stacking import test_race

    stack = test_race.race(test_race.MODELS[:3]).fit(test_race.X, test_race.y)
    ax = plot.timeline(stack)
    assert sorted(round(bar.get_height(), 1) for bar in ax.patches) == [0.3] + [0.8] * 12
    assert "retired" in [text.get_text() for text in ax.get_legend().get_texts()]
