"""Fit a peer of `dstack fit` on a table. A script that imports nothing of this project, because
AutoGluon lives in an environment of its own.

Its argument is a JSON object. It prints the time at which the model was on disk, and then writes
predictions as `dstack predict --proba` does.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd


def autogluon(train, job):
    from autogluon.tabular import TabularPredictor

    if "group" in train:
        train["group"] = train["group"].rank(method="dense").astype(int) % 5
    several = "binary" if train["target"].nunique() == 2 else "multiclass"
    return TabularPredictor(
        "target",
        problem_type=several if job["classify"] else "regression",
        eval_metric="log_loss" if job["classify"] else "root_mean_squared_error",
        groups="group" if "group" in train else None,
        path=str(Path(job["folder"], "autogluon")),
        verbosity=1,
    ).fit(
        train,
        presets="best_quality",
        time_limit=job["seconds"],
        # Both of these otherwise need Ray, which has no room on two cores.
        dynamic_stacking=False,
        ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
        **({"validation_structure": {"time_on": "time"}} if "time" in train else {}),
    )


def lightgbm(train, job):
    import joblib
    from lightgbm import LGBMClassifier, LGBMRegressor

    model = (LGBMClassifier if job["classify"] else LGBMRegressor)(verbose=-1)
    model.fit(train.drop(columns=["target", "group"], errors="ignore"), train["target"])
    joblib.dump(model, Path(job["folder"], "lightgbm.pkl"))
    return model


def read(job, name):
    table = pd.read_csv(Path(job["folder"], name))
    if "time" in table and job["peer"] == "autogluon" and table["time"].dtype.kind not in "if":
        table["time"] = pd.to_datetime(table["time"])
    if job["peer"] == "lightgbm":
        text = table.columns.difference([*table.select_dtypes(["number", "bool"]), "target"])
        table = table.astype(dict.fromkeys(text, "category"))
    return table


def main():
    job = json.loads(sys.argv[1])
    model = {"autogluon": autogluon, "lightgbm": lightgbm}[job["peer"]](read(job, "train.csv"), job)
    print(time.time())
    test = read(job, "test.csv")
    if job["classify"]:
        answer = pd.DataFrame(model.predict_proba(test), columns=model.classes_)
        answer = answer.add_prefix("proba_")
    else:
        answer = pd.DataFrame({"prediction": model.predict(test)})
    answer.to_csv(Path(job["folder"], "answer.csv"), index=False)


if __name__ == "__main__":
    main()
