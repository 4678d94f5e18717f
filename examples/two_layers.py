"""Stack two layers of models, and find out whether the second one pays.

It does where the base models see different parts of the data and those parts interact: here,
Friedman's second synthetic problem. On scikit-learn's diabetes data (Efron et al., 2004), where
every model sees every column, it does not.
"""

import tempfile

from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes, make_friedman2
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dstack


def seeing(columns, model):
    return make_pipeline(make_column_transformer((StandardScaler(), columns)), model)


def usual_models():
    return [("ridge", RidgeCV()), ("trees", ExtraTreesRegressor(30, min_samples_leaf=5))]


specialists = [
    ("left", seeing([0, 1], KNeighborsRegressor(40))),
    ("right", seeing([2, 3], KNeighborsRegressor(40))),
]
cases = {
    "Specialists": (specialists, make_friedman2(1_500, noise=30, random_state=0)),
    "Diabetes": (usual_models(), load_diabetes(return_X_y=True)),
}

for title, (models, (X, y)) in cases.items():
    # The second layer is just another stack, in the place of the final estimator.
    second_layer = dstack.StackingRegressor(usual_models(), "pool")
    # With a cache, the two evaluations share the first layer's fits.
    with tempfile.TemporaryDirectory() as cache:
        for label, final in [("one layer", "pool"), ("two layers", second_layer)]:
            stack = dstack.StackingRegressor(models, final, memory=cache, random_state=0)
            print(f"{title}, {label}\n{dstack.evaluate(stack, X, y)}\n")
