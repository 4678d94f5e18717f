"""Text that several public docstrings share, so that it is written once and `help()` shows it all.

A docstring, or a text here, includes another text with a line that holds only `$name`.
"""

from __future__ import annotations

import inspect
import re
from typing import TypeVar

T = TypeVar("T")


def with_shared_text(thing: T) -> T:
    """Replace each line `$name` in the docstring of a class or function with that shared text."""
    if thing.__doc__ is not None:  # `python -OO` removes docstrings.
        thing.__doc__ = _filled(inspect.cleandoc(thing.__doc__))
    return thing


def _filled(text: str) -> str:
    return re.sub(r"(?m)^\$(\w+)$", lambda line: _filled(_TEXTS[line[1]].strip("\n")), text)


_TEXTS = {
    "estimators": """
estimators : list of (str, estimator)
    The base models, each with a name. "drop" in place of a model leaves it out. A name
    must not contain "__", and must not be the name of one of the parameters below.
""",
    "combiners": """
    Instead of an estimator, you can name a combiner:

    - "pool" learns one non-negative weight per model.
    - "greedy" averages the models that forward selection picks. Its weights sum to 1.
    - "auto" picks the best of several candidates by cross-validation.
""",
    "cv": """
    A splitter or a list of (train, test) row positions is used as given, and need not
    hold out every row. "prefit" means that the base models are already fitted, on other
    rows. "in-sample" trains the final estimator on predictions for the base models' own
    training rows, which overfits and is only for comparison.
""",
    "n_jobs": """
n_jobs : int or None, default=-1
    How many cores of this machine to use, counted as in joblib: -1 means all. Each fit
    gets some of them as threads. With 1, the fits run in the calling thread, where a
    debugger works. None means 1, unless `joblib.parallel_config` sets another number.
""",
    "verbose": """
verbose : int, default=0
    1 shows a progress bar with the time left. In a notebook it is a widget, if
    `ipywidgets` is installed.
""",
    "scheduler": """
scheduler : str, default=None
    Where the fits run: a Dask cluster at `tcp://...` or `tls://...`, or "threads" or
    "processes" on this machine. None uses the active `distributed.Client` if there is
    one, and otherwise worker processes on this machine.
    With `n_jobs=1`, None uses the calling thread instead.
""",
    "memory": """
memory : str, Path or joblib.Memory, default=None
    A folder in which finished fits are cached. A later `fit` or `evaluate` with the
    same data skips every fit that it finds there. The cache holds pickles, which can
    run code, so use a folder that only people you trust can write to.
""",
    "scoring": """
scoring : str or callable, default=None
    The metric that the stack is judged by: a scikit-learn scorer, its name, or a short
    name ("auc", "log_loss", "brier", "mae", "mape", "mse", "rmse", "msle", "rmsle").
    Greater is always better. "greedy" and "auto" choose by it, and it is the metric of
    `cv_score_` and the default of `leaderboard` and `evaluate`. For a classifier, a
    metric of predicted labels, such as "f1", also tunes `threshold_` or
    `class_factors_`. None means log loss for classification and RMSE for regression.
""",
    "resources": """
resources : dict, default=None
    The Dask resources that each fit of a model needs, such as `{"xgb": {"GPU": 1}}`.
    Such a fit runs only on a worker that has declared them and has them free.
""",
    "stack_parameters": """
$n_jobs
passthrough : bool, default=False
    Whether the final estimator gets X as well as the base models' predictions.
$verbose
$scheduler
refit : bool, default=True
    Whether to fit each base model once more, on all rows. False skips that fit, and
    predicts with the mean of the models that were fitted on the folds.
$memory
on_error : {"raise", "drop"}, default="raise"
    What to do when a base model fails. "drop" gives a warning, records the cause in
    `errors_`, and builds the stack from the other models.
time_limit : float, default=None
    Seconds after which the base models' fits are stopped. The stack is built from the
    models that have finished all their fits. If none has, `fit` raises `TimeoutError`.
    The final estimator's fit comes on top of the limit. With `n_jobs=1` or
    `scheduler="threads"`, a fit that has started runs to its end.
max_meta_rows : int, default=2_000_000
    For Dask input only: the most rows that the final estimator learns from. A larger
    table is sampled.
random_state : int, RandomState or None, default=None
    Sets every seed that is unset, in the base models, the final estimator and a
    splitter that shuffles. It never turns shuffling on. Each seed depends on the
    model's name and the parameter's path, so two copies of a model get different seeds.
    To let pipelines share a random step, give that step a seed yourself.
$scoring
shortcuts : bool, str or collection of str, default=False
    Ways to do less work, which change the result slightly. "race" stops, after each
    fold, the models that do not help the stack. "oob" fits a forest once, and uses its
    out-of-bag predictions in place of folds. True turns both on.
$resources
""",
    "auto_parameters": """
budget : float, default=None
    Seconds to spend. AutoStack plans for them: it tries a long list of models, stops
    those that do not help, and adds a second layer if that scores better. It always
    returns a model, from a sample of the rows if necessary, and stops early when more
    models no longer help. None fits a few quick models, however long that takes.
$scoring
    Absolute and logarithmic errors also change the base models' losses.
models : list of str, default=None
    The built-in models to use in place of the default choice, such as "lightgbm",
    "extra-trees", "linear", "kernel" and "network". A wrong name gives an error that
    lists them all. A model that fails is left out with a warning.
estimators : list of (str, estimator), default=()
    Models of your own, which are stacked with the built-in ones. One that has a
    built-in model's name replaces that model.

    - A model that is or contains a `Pipeline` gets a DataFrame of floats, pandas
      categories, datetimes and lower-case text. Each text column is also summarized in 16
      columns of numbers, `<name>__topic<i>`.
    - A model in `AsWritten` gets a DataFrame with the original text and no added columns.
    - Any other model gets a matrix of scaled numbers with no missing values.
cv : int, splitter or iterable of (train, test), default=None
    None means five folds, unless a budget chooses another number. A number only sets
    how many folds there are: they follow `time`, or else are shuffled and keep groups
    and repeated rows together. A splitter is used as given.
time : str, int or False, default=None
    A column, or a level of the index, of dates or numbers. Each fold then learns from
    earlier rows and holds out later ones. It cannot be combined with a splitter or
    `groups`. None looks for dates that the rows are sorted by, unless a splitter or
    `groups` is given. False shuffles the rows.
types : dict, default=None
    The type of some columns: "number", "category", "text" or "date", as in
    `{"postcode": "category"}`. A column that is named here is never left out. The types
    of the other columns are inferred.
refit : bool, default=None
    True fits each model once more on all rows, which gives a smaller and faster model.
    False predicts with the mean of the models that were fitted on the folds. None means
    True for folds in time order, and otherwise False.
time_limit : float, default=None
    Seconds after which the fits are stopped, and the stack is built from the finished
    models. AutoStack does not plan for this limit, so `fit` raises `TimeoutError` if no
    model has finished. You usually want `budget` instead.
$scheduler
$n_jobs
    With a budget of 10 seconds or more, or a budget and models of your own, the fits
    run in worker processes even with `n_jobs=1`, so that late ones can be stopped.
$memory
    A fit with a larger budget continues from the fits of a smaller one.
random_state : int, RandomState or None, default=None
    Seeds the folds and the models. None is the same as 0.
$verbose
$resources
""",
    "blend_parameters": """
final_estimator : estimator or {"auto", "pool", "greedy"}, default="auto"
    The model that combines the predictions.
$combiners
$scoring
cv : int, splitter or iterable of (train, test), default=None
    The folds on which the final estimator is chosen and scored. Give the folds that
    made the predictions if you have them, and `TimeSeriesSplit` for rows in time order.
    None means five folds, which keep groups together and are stratified for classes.
    They are shuffled only if the rows are sorted by a regression's target.
random_state : int, RandomState or None, default=None
    Sets every seed that is unset.
""",
    "class_attributes": """
classes_ : ndarray of shape (n_classes,)
    The class labels, in the order of the columns of `predict_proba`.
threshold_ : float
    Only with two classes and a `scoring` of predicted labels. `predict` gives
    `classes_[1]` where its probability is at least this value (its `decision_function`, if
    the final estimator has no probabilities). You can assign your own.
class_factors_ : ndarray of shape (n_classes,)
    Only with three or more classes and a `scoring` of predicted labels. `predict` gives
    the class with the largest probability times factor. You can assign your own, or
    None for the most probable class.
""",
    "final_attributes": """
final_estimator_ : estimator
    The fitted final estimator. With "auto", its `choice_` names the chosen candidate,
    and its `losses_` has each candidate's cross-validated loss.
weights_ : dict
    Each model's weight, by name. Only if the combiner has one weight per model.
    `predict` does not run a model whose weight is zero.
contributions_ : dict
    How much the stack relies on each model, as shares that sum to 1: the change in the
    stack's prediction when that model's predictions are shuffled. It works with any
    final estimator.
cv_score_ : float
    The stack's own score on held-out rows, by `scoring` and with any tuned threshold.
    It is slightly optimistic. `cv_scores` compares it with simpler models.
oof_ : ndarray of shape (n_samples, n_meta_features)
    The out-of-fold predictions: the columns of `transform`, without X. A row that no
    fold held out has NaN. A model file keeps them only with `keep_rows=True`.
n_features_in_ : int
    The number of columns seen in `fit`. Only if X has columns.
feature_names_in_ : ndarray of shape (n_features,)
    The names of those columns. Only if all the names are strings.
""",
    "stack_attributes": """
estimators_ : list of estimator
    The fitted base models, without those that were left out. As in scikit-learn, a
    classifier here knows each class by its position in `classes_`.
named_estimators_ : Bunch
    The same models by name, with "drop" for those that were left out.
stack_method_ : list of str
    The method whose output each model in `estimators_` contributes.
$final_attributes
oof_indices_ : ndarray of int
    The position in X of each row of `oof_`. Only after a fit on Dask input, or when
    AutoStack has used a sample.
schema_ : Schema
    The training table's columns, with their types and category labels. New rows are
    converted to match. Only if X had named columns, or with AutoStack.
fits_ : list of namedtuple
    A record of each fit of a base model: `model`, `fold` (None for the fit on all
    rows), `seconds`, `worker`, `cached` and `started` (a Unix time).
    `pandas.DataFrame(stack.fits_)` makes a table of them.
errors_ : dict
    The exception of each model that failed and was left out, by name. A model that ran
    out of time has a `TimeoutError`.
shortcuts_ : dict
    What a shortcut did to each model that it affected, by name. A model that the race
    has stopped ("retired") is left out of the stack.
""",
    "auto_attributes": """
notes_ : list of str
    What AutoStack decided about the table: columns that it left out, the folds, a
    sample, a likely leak. Read it after each fit. It is saved with the model.
n_samples_ : dict
    For each model in the stack, the most rows that one of its fits learnt from.
$stack_attributes
""",
    "refused": """
These combinations are refused before any model is fitted:

- a named combiner with `passthrough`, several targets, negative sample weights, a
  classifier that has no probabilities, or a prefit model whose classes are not those of
  y;
- `refit=False` with a model that contributes class labels, with a precomputed kernel,
  or with no folds;
- Dask input with `passthrough`;
- a `scoring` that does not suit y;
- an invalid parameter of a final estimator from scikit-learn;
- the default final estimator with a multilabel target, or with `passthrough` of text or
  missing values.
""",
    "X": """
X : array-like, sparse matrix, data frame or Dask collection
    The rows, with the same columns as in `fit`. If those columns had names, a dict or a
    list of dicts works too.
""",
    "predict_params": """
**predict_params : dict
    Passed to the final estimator. With metadata routing, they are passed to the models
    that request them. Dask input takes none.
""",
    "groups": """
groups : array-like of shape (n_samples,), default=None
    A label for each row, such as a patient's number. Rows with the same label stay on
    one side of every fold, unless `cv` is a splitter that ignores groups, which gives a
    warning.
""",
    "score_parameters": """
$X
y : array-like or Dask collection
    The true target of each row.
sample_weight : array-like or Dask collection, default=None
    The weight of each row.
""",
    "iris_stack": """
>>> from sklearn.datasets import load_iris
>>> from sklearn.naive_bayes import GaussianNB
>>> from sklearn.neighbors import KNeighborsClassifier
>>> from dstack import StackingClassifier
>>> X, y = load_iris(return_X_y=True)
>>> models = [("bayes", GaussianNB()), ("knn", KNeighborsClassifier())]
>>> stack = StackingClassifier(models, n_jobs=1).fit(X, y)
""",
    "diabetes_stack": """
>>> from sklearn.datasets import load_diabetes
>>> from sklearn.linear_model import Ridge
>>> from sklearn.neighbors import KNeighborsRegressor
>>> from dstack import StackingRegressor
>>> X, y = load_diabetes(return_X_y=True)
>>> models = [("ridge", Ridge(0.1)), ("knn", KNeighborsRegressor())]
>>> stack = StackingRegressor(models, "pool", n_jobs=1).fit(X, y)
""",
    "textbook_data": """
level1_estimators : list of (str, estimator)
    The base models. Copies of them are fitted.
level2_estimator : classifier
    The final estimator, which combines their predictions. A copy of it is fitted.
X : array-like, sparse matrix or data frame
    The training rows.
y : array-like of shape (n_samples,)
    The label of each row, of any type.
""",
    "textbook_options": """
use_probabilities : bool, default=False
    Whether the final estimator learns from probabilities instead of labels. It is given
    text labels as their positions in sorted order.
random_state : int, default=None
    Sets every seed that is unset.
$n_jobs
$scheduler
""",
    "textbook_result": """
dict
    "level-1" has the fitted (name, model) pairs, "level-2" the fitted final estimator,
    and "use-proba" the value of `use_probabilities`.
""",
    "textbook_models": """
>>> from sklearn.datasets import make_moons
>>> from sklearn.naive_bayes import GaussianNB
>>> from sklearn.neighbors import KNeighborsClassifier
>>> from dstack import functional
>>> X, y = make_moons(200, noise=0.25, random_state=0)
>>> models = [("3-NN", KNeighborsClassifier(3)), ("bayes", GaussianNB())]
""",
    "plane": """
X : array-like or data frame of shape (n_samples, 2)
    The rows, which set the extent of the picture.
y : array-like of shape (n_samples,)
    Their labels or values.
points : bool, default=True
    Whether to draw the rows.
""",
    "ax": """
ax : matplotlib.axes.Axes, default=None
    Where to draw. None makes a new figure.
""",
}
