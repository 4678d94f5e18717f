import io

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from dstack.cli.commands import main

QUICK = ["--models", "linear", "--folds", "2", "--jobs", "1"]


def dstack(*arguments, status=0):
    """Run the command in this process, and check its exit status."""
    result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def refusal(*arguments):
    return dstack(*arguments, status=2).stderr


def predictions(*arguments):
    text = dstack("predict", *arguments).stdout
    return pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)


def scores(*arguments):
    """Return the rows of the printed table, which stand between its rule and an empty line."""
    table = dstack("score", *arguments).stdout.split("--\n")[1].split("\n\n")[0]
    return {name: float(score) for name, score in map(str.split, table.splitlines())}


def customers(n=60, seed=0):
    rng = np.random.default_rng(seed)
    city = rng.choice(["Köln", "New York", "São Paulo"], n)
    income = rng.normal(20_000, 15_000, n).round(2)
    leaves = income / 15_000 + (city == "Köln") + rng.normal(size=n) > 1.6
    return pd.DataFrame({"city": city, "income": income, "visits": rng.integers(0, 9, n)}).assign(
        churn=np.where(leaves, "yes", "no")
    )


def write(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A model file for `customers`."""
    folder = tmp_path_factory.mktemp("model")
    table = write(customers(), folder / "customers.csv")
    dstack("fit", table, "--target", "churn", "--out", folder / "churn.dstack", *QUICK)
    return folder / "churn.dstack"


@pytest.fixture(scope="session")
def regressor(tmp_path_factory):
    """A model file of two models for the income of `customers`, with its report beside it."""
    folder = tmp_path_factory.mktemp("regressor")
    table, out = write(customers(300), folder / "customers.csv"), folder / "income.dstack"
    options = [
        "--models",
        "linear,kernel",
        "--metric",
        "mae",
        "--keep-rows",
        "--report",
        folder / "report.html",
    ]
    dstack("fit", table, "--target", "income", "--out", out, *QUICK, *options, "--evaluate")
    return out


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr("dstack.cli.report.charts.picture", lambda *_, **__: "data:,")


@pytest.fixture
def fit(tmp_path):
    """Fit a frame, or a file, quickly; the model is `fit.out`."""

    def run(table, *options, target="churn", status=0):
        if isinstance(table, pd.DataFrame):
            table = write(table, tmp_path / "table.csv")
        arguments = ["--target", target, "--out", run.out, *QUICK, *options]
        return dstack("fit", table, *arguments, status=status)

    run.out = tmp_path / "model.dstack"
    return run
