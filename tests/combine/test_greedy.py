import numpy as np
import pytest

from dstack.combine.greedy import ROUNDS
from tests.combine.support import KINDS, fitted, loss, output, predictions


@pytest.mark.parametrize("n_classes", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_weights_equal_forward_selection_written_out(n_classes, seed):
    blocks, y = predictions(n_classes, seed=seed)
    weight = np.random.default_rng(seed).exponential(size=len(y))
    full = [np.hstack([1 - b, b]) if n_classes == 2 else b.squeeze() for b in blocks]

    def loss_of(picks):
        return loss(np.mean([full[m] for m in picks], axis=0), y, weight)

    picks = []
    for _ in range(ROUNDS):
        picks.append(min(range(len(full)), key=lambda m: loss_of([*picks, m])))
    best = min((picks[: i + 1] for i in range(ROUNDS)), key=loss_of)
    greedy = fitted("greedy", blocks, y, n_classes, weight)
    assert greedy.weights_ == pytest.approx(np.bincount(best, minlength=len(full)) / len(best))
    assert loss(output(greedy, blocks), y, weight) == pytest.approx(loss_of(best))


@pytest.mark.parametrize("n_classes", KINDS)
def test_a_twin_is_never_picked(n_classes):
    blocks, y = predictions(n_classes)
    assert not fitted("greedy", blocks * 2, y, n_classes).weights_[len(blocks) :].any()
