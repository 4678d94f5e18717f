"""A multilayer perceptron for tables.

It has what scikit-learn's lacks, and what makes such a network a match for boosters: a learning
rate that falls, averaged weights, a learnt scale for each input, dropout, and validation rows that
respect groups and time.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from scipy.special import log_softmax, softmax

from dstack.auto.learner import Learner

_SCALE_RATE = 6  # how much faster the inputs' scales learn than the weights
_STEPS_PER_EPOCH = 32
_LAST_CHECK = 0.7  # of the epochs; a network that still improves then gets the validation rows too


class Network(Learner):
    """A network of SiLU units, trained by AdamW until its validation loss stops falling.

    Parameters
    ----------
    classify : bool
    hidden : tuple of int
        The width of each hidden layer.
    epochs : int
        The most passes over the rows.
    learning_rate, weight_decay, dropout : float
    absolute : bool, default=False
        Whether a regressor minimises the absolute error, and not the squared.
    random_state : int, RandomState or None, default=None
    """

    learns_from_validation_rows = False

    def __init__(
        self,
        classify: bool,
        hidden: tuple[int, ...] = (128, 128),
        epochs: int = 40,
        learning_rate: float = 0.005,
        weight_decay: float = 0.05,
        dropout: float = 0.0,
        absolute: bool = False,
        random_state: Any = None,
    ) -> None:
        self.classify = classify
        self.hidden = hidden
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.dropout = dropout
        self.absolute = absolute
        self.random_state = random_state

    def _fit(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        held: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        targets = self._targets(y)
        widths = [X.shape[1], *self.hidden, targets.shape[1]]
        now, gradient, average = (_Parameters(widths) for _ in range(3))
        for matrix, _ in now.layers[:-1]:
            matrix[:] = rng.normal(0, len(matrix) ** -0.5, matrix.shape)
        if self.classify:
            now.layers[-1][1][:] = np.log(weight @ targets / len(y) + 1e-4)
        average.flat[:] = now.flat
        adam = _Adam(now, self.weight_decay)

        rows, valid = np.flatnonzero(~held), np.flatnonzero(held)
        batch = int(np.clip(len(rows) // _STEPS_PER_EPOCH, 32, 256))
        kept = rng.random((8 * batch, max(self.hidden))) >= self.dropout
        masks = (kept / (1 - self.dropout)).astype(np.float32)
        best_loss, best_epoch = np.inf, 0
        for epoch in range(self.epochs):
            batches = np.array_split(rng.permutation(rows), max(1, len(rows) // batch))
            for i, some in enumerate(batches):
                starts = rng.integers(6 * batch, size=len(self.hidden) if self.dropout else 0)
                drops = [masks[start : start + len(some)] for start in starts]
                self._backpropagate(now, gradient, X[some], targets[some], weight[some], drops)
                done = (epoch + (i + 1) / len(batches)) / self.epochs
                adam.step(gradient.flat, self.learning_rate * min(20 * done, 1.02 - done))
                if i % 4 == 0:
                    share = max(4 / adam.steps, 2 / len(batches))
                    average.flat += min(1, share) * (now.flat - average.flat)
            layers = average.export()
            loss = self._loss(_forward(layers, X[valid]), targets[valid]) @ weight[valid]
            if not epoch or not len(valid) or loss < best_loss:
                best_loss, best_epoch, self.layers_ = loss, epoch, layers
            elif epoch - best_epoch > max(5, self.epochs // 5):
                break
            if epoch == int(_LAST_CHECK * self.epochs) and epoch - best_epoch <= self.epochs // 10:
                rows, valid = np.arange(len(y)), valid[:0]

    def _loss(self, output: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if self.classify:
            return -(log_softmax(output, axis=1) * targets).sum(axis=1)
        return np.abs(output - targets)[:, 0] ** (1 if self.absolute else 2)

    def _slope(self, output: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the derivative of each row's loss by its outputs."""
        if self.classify:
            odds = np.exp(output - output.max(axis=1, keepdims=True))
            return odds / odds.sum(axis=1, keepdims=True) - targets
        return np.tanh(20 * (output - targets)) if self.absolute else output - targets

    def _backpropagate(
        self,
        now: _Parameters,
        gradient: _Parameters,
        X: np.ndarray,
        targets: np.ndarray,
        weight: np.ndarray,
        drops: list[np.ndarray],
    ) -> None:
        """Write the gradient of a batch's mean loss into `gradient`."""
        scales = now.scales()
        inputs, slopes = [X], []
        for depth, (matrix, bias) in enumerate(now.layers[:-1]):
            units = (inputs[-1] if depth else X * scales) @ matrix
            units += bias
            gate = _sigmoid(units)
            units *= gate
            slope = 1 - gate
            slope *= units
            slope += gate
            if drops:
                units *= drops[depth][:, : len(bias)]
                slope *= drops[depth][:, : len(bias)]
            inputs.append(units)
            slopes.append(slope)
        matrix, bias = now.layers[-1]
        delta = self._slope(inputs[-1] @ matrix + bias, targets) * (weight / len(X))[:, None]
        for depth in reversed(range(len(now.layers))):
            of_matrix, of_bias = gradient.layers[depth]
            np.dot(inputs[depth].T, delta, out=of_matrix)
            delta.sum(axis=0, out=of_bias)
            if depth:
                delta = np.dot(delta, now.layers[depth][0].T)
                delta *= slopes[depth - 1]
        gradient.raw_scales[:] = _SCALE_RATE * np.einsum("ij,ij->i", of_matrix, now.layers[0][0])
        of_matrix *= scales[:, None]

    def _output(self, X: np.ndarray) -> np.ndarray:
        output = _forward(self.layers_, X).astype(float)
        return softmax(output, axis=1) if self.classify else self.centre_ + self.spread_ * output


Layers = list[tuple[np.ndarray, np.ndarray]]


def _sigmoid(values: np.ndarray) -> np.ndarray:
    """Through tanh, which NumPy computes several times as fast as SciPy does expit."""
    result = np.tanh(0.5 * values)
    result *= 0.5
    result += 0.5
    return result


def _forward(layers: Layers, X: np.ndarray) -> np.ndarray:
    for matrix, bias in layers[:-1]:
        X = X @ matrix + bias
        X *= _sigmoid(X)
    return X @ layers[-1][0] + layers[-1][1]


class _Parameters:
    """A network's numbers as views of one vector, so that a step of Adam is a few NumPy calls."""

    def __init__(self, widths: list[int]) -> None:
        shapes = list(itertools.pairwise(widths))
        sizes = [*(a * b for a, b in shapes), *widths[1:], widths[0]]
        self.flat = np.zeros(sum(sizes), dtype=np.float32)
        self.weights = self.flat[: sum(sizes[: len(shapes)])]
        *parts, self.raw_scales = np.split(self.flat, np.cumsum(sizes)[:-1])
        self.layers = [
            (parts[i].reshape(shape), parts[len(shapes) + i]) for i, shape in enumerate(shapes)
        ]

    def scales(self) -> np.ndarray:
        return 1 + _SCALE_RATE * self.raw_scales

    def export(self) -> Layers:
        """Return a copy of the layers, with the inputs' scales taken into the first."""
        layers = [(matrix.copy(), bias.copy()) for matrix, bias in self.layers]
        layers[0][0][:] *= self.scales()[:, None]
        return layers


class _Adam:
    """Adam with decoupled weight decay. It changes `parameters` in place."""

    def __init__(self, parameters: _Parameters, decay: float) -> None:
        self.parameters, self.decay, self.steps = parameters, decay, 0
        self.mean, self.square = np.zeros_like(parameters.flat), np.zeros_like(parameters.flat)

    def step(self, gradient: np.ndarray, rate: float) -> None:
        """Move against `gradient`, which is overwritten."""
        self.steps += 1
        gradient += 1e-12  # keeps the running sums from turning subnormal, which is slow
        self.mean *= 0.9
        self.mean += gradient
        self.square *= 0.98
        self.square += np.square(gradient, out=gradient)
        move = np.sqrt(self.square, out=gradient)
        move += 1e-7
        np.divide(self.mean, move, out=move)
        move *= rate * 0.1 / (1 - 0.9**self.steps) * ((1 - 0.98**self.steps) / 0.02) ** 0.5
        self.parameters.flat -= move
        self.parameters.weights *= 1 - rate * self.decay
