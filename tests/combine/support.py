import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold

from dstack.combine import make_combiner

KINDS = [0, 2, 4]  # the number of classes; 0 for regression


def predictions(n_classes, n=300, n_models=4, seed=0):
    """Return a list of models' columns, each noisier than the one before, and the target."""
    rng = np.random.default_rng(seed)
    if not n_classes:
        signal = rng.normal(size=(n, 1))
        blocks = [signal + 0.5 * (m + 1) * rng.normal(size=(n, 1)) for m in range(n_models)]
        return blocks, 3 + signal[:, 0] + 0.3 * rng.normal(size=n)
    signal = 2 * rng.normal(size=(n, n_classes))
    y = (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    noisy = [signal + (m + 1) * rng.normal(size=signal.shape) for m in range(n_models)]
    return [columns(softmax(margins, axis=1)) for margins in noisy], y


def columns(proba):
    return proba[:, 1:] if proba.shape[1] == 2 else proba


def perfect(y, n_classes):
    return columns(np.eye(n_classes)[y]) if n_classes else y[:, None]


def fitted(name, blocks, y, n_classes, sample_weight=None, splits="five"):
    combiner = make_combiner(
        name,
        classifier=bool(n_classes),
        n_models=len(blocks),
        default=LogisticRegression() if n_classes else RidgeCV(),
        splits=list(KFold(5).split(y)) if splits == "five" else splits,
        random_state=None,
    )
    return combiner.fit(np.hstack(blocks), y, sample_weight=sample_weight)


def output(combiner, blocks):
    return getattr(combiner, "predict_proba", combiner.predict)(np.hstack(blocks))


def loss(predicted, y, weight=None):
    if predicted.ndim == 1:
        return np.average((predicted - y) ** 2, weights=weight)
    return np.average(-np.log(predicted[np.arange(len(y)), y].clip(1e-15)), weights=weight)
