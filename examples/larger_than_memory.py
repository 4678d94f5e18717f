"""Fit a stack on a folder of Parquet files, and write its predictions as Parquet.

No process ever holds more than a few of the files, so only the disk limits --rows.
"""

import argparse
import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from dstack import Blockwise, Incremental, StackingClassifier, Subsample

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rows", type=int, default=200_000, help="default: %(default)s")
arguments = parser.parse_args()
FEATURES = [f"x{i}" for i in range(10)]


def write_table(folder: Path, rows: int, seed: int) -> dd.DataFrame:
    folder.mkdir()
    rng, n_files = np.random.default_rng(seed), max(4, rows // 500_000)
    for i in range(n_files):
        part = pd.DataFrame(rng.normal(size=(rows // n_files, 10)), columns=FEATURES)
        risk = part.x0 + part.x1 * part.x2 + np.sin(2 * part.x3) + rng.normal(size=len(part))
        part.assign(outcome=np.where(risk > 0, "late", "on time")).to_parquet(
            folder / f"{i}.parquet"
        )
    return dd.read_parquet(folder)


linear = make_pipeline(StandardScaler(), SGDClassifier(loss="log_loss", average=True))
stack = StackingClassifier(
    [
        ("linear", Incremental(linear)),  # Every row, a file at a time.
        ("trees", Blockwise(DecisionTreeClassifier(max_depth=6))),  # A tree per file.
        ("booster", Subsample(HistGradientBoostingClassifier(max_iter=30), 20_000)),
    ],
    max_meta_rows=50_000,
    random_state=0,
)

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    train = write_table(folder / "train", arguments.rows, seed=0)
    stack.fit(train[FEATURES], train["outcome"])
    print(f"Level 2 learnt from {len(stack.oof_):,} of {len(train):,} rows.\n")
    print(stack.leaderboard().round(3), end="\n\n")

    new = write_table(folder / "new", arguments.rows // 4, seed=1)
    new.assign(prediction=stack.predict(new[FEATURES])).to_parquet(folder / "predictions")
    written = dd.read_parquet(folder / "predictions")
    accuracy = (written["prediction"] == written["outcome"]).mean().compute()
    print(f"Accuracy on new rows: {accuracy:.3f}")
