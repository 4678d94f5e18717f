"""What every combiner promises."""

import pickle
import tracemalloc

import numpy as np
import pytest

from dstack.combine import COMBINERS
from tests.combine.support import KINDS, fitted, loss, output, perfect, predictions

pytestmark = pytest.mark.filterwarnings("error")
every_kind = pytest.mark.parametrize("n_classes", KINDS)
every_combiner = pytest.mark.parametrize("name", COMBINERS)
weighing = pytest.mark.parametrize("name", ["pool", "greedy"])


@every_kind
@every_combiner
def test_it_beats_the_best_model_on_new_rows_and_survives_pickling(name, n_classes):
    blocks, y = predictions(n_classes, n=3000)
    combiner = fitted(name, [b[:600] for b in blocks], y[:600], n_classes)
    combiner = pickle.loads(pickle.dumps(combiner))
    best = np.hstack([1 - blocks[0], blocks[0]]) if n_classes == 2 else blocks[0].squeeze()
    assert loss(output(combiner, blocks)[600:], y[600:]) < loss(best[600:], y[600:])


@every_kind
@every_combiner
def test_it_follows_a_perfect_model_among_twins_constants_and_certain_fools(name, n_classes):
    blocks, y = predictions(n_classes, n=120, n_models=2)
    fool, constant = perfect(y[::-1], n_classes), perfect(y * 0, n_classes)
    blocks = [*blocks, blocks[0], fool, constant, perfect(y, n_classes)]
    combiner = fitted(name, blocks, y, n_classes)
    assert loss(output(combiner, blocks), y) < 1e-4
    assert combiner.predict(np.hstack(blocks)) == pytest.approx(y, abs=1e-6)


@every_kind
@weighing
def test_a_weight_of_two_is_a_row_given_twice(name, n_classes):
    blocks, y = predictions(n_classes)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    repeated = fitted(name, [b.repeat(counts, axis=0) for b in blocks], y.repeat(counts), n_classes)
    weighted = fitted(name, blocks, y, n_classes, counts)
    assert output(weighted, blocks) == pytest.approx(output(repeated, blocks), abs=1e-7)


@every_kind
@weighing
def test_the_columns_of_a_model_with_no_weight_do_not_matter(name, n_classes):
    blocks, y = predictions(n_classes, n_models=2)
    wrong = perfect((y + 1) % n_classes, n_classes) if n_classes else -50 * y[:, None]
    combiner = fitted(name, [*blocks, wrong], y, n_classes)
    assert combiner.weights_[-1] == 0
    assert (output(combiner, [*blocks, 0 * wrong]) == output(combiner, [*blocks, wrong])).all()


@every_combiner
def test_a_class_that_was_never_held_out_keeps_its_column(name):
    blocks, y = predictions(4)
    proba = output(fitted(name, [b[y != 1] for b in blocks], y[y != 1], 4), blocks)
    assert proba.sum(axis=1) == pytest.approx(1)
    assert (proba.argmax(axis=1) == y)[y == 3].mean() > 0.5


@every_kind
@weighing
@pytest.mark.slow
def test_memory_stays_far_below_the_size_of_the_input(name, n_classes):
    blocks, y = predictions(n_classes, n=40_000, n_models=20 // max(n_classes - 1, 1))
    Z = np.hstack(blocks)
    combiner = fitted(name, [b[:50] for b in blocks], y[:50], n_classes)
    tracemalloc.start()
    combiner.fit(Z, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Z.nbytes / 2


@every_combiner
@pytest.mark.parametrize(
    ("weight", "message"),
    [(np.zeros(300), "not all zero"), (-np.ones(300), "not negative"), (np.ones(3), "300 rows")],
)
def test_unusable_weights_are_refused(name, weight, message):
    with pytest.raises(ValueError, match=message):
        fitted(name, *predictions(2), 2, weight)


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'mean' is not a combiner.*pool"):
        fitted("mean", *predictions(2), 2)
