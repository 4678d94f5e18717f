"""What should not be learnt from: totals, constants, ids, misread amounts, and leaks."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeRegressor

from dstack.cli.columns import MAX_CATEGORIES, Column
from dstack.cli.console import note, quoted, warn
from dstack.cli.notation import Notation
from dstack.cli.table import place
from dstack.cli.target import Target
from dstack.cli.text import as_text, is_text, key, matches, spellings

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index|no|nr|number|rownames)$)|[a-z]I[dD]$")
_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datum|day|when|since|at|on)($|[\W_]))|[a-z]Date")
_TOTAL = r"((grand|sub)[- ]?)?(total[se]?|totaal|sum|summe|gesamt|gesamtergebnis):?"
_SUMMARY = rf"{_TOTAL}|.+ total|zwischensumme|(average|avg|mean):?"
_PLAINLY = "If it holds amounts or dates, write them like 1234.5 or 2024-01-31."
_SAMPLE = 3_000
_GIVEN_AWAY = 0.97


def ends_in_total(cells: pd.DataFrame, amounts: pd.Series | None = None) -> bool:
    """Whether the last row alone is labelled as a total, or has the sum of the other amounts."""
    if amounts is not None and amounts.nunique() > 10:
        rest = amounts.iloc[:-1].sum()
        if abs(rest) > amounts.iloc[:-1].abs().max() and np.isclose(rest, amounts.iloc[-1]):
            return True
    return any(
        re.fullmatch(_TOTAL, key(str(cell))) and (cells[name] == cell).sum() == 1
        for name, cell in cells.iloc[-1].items()
    )


def warn_of_summaries(cells: pd.DataFrame) -> None:
    """Warn of rows that are labelled as totals or averages, and are emptier than most or alone."""
    texts = [as_text(column) for _, column in cells.items() if is_text(column)]
    for column in texts:
        labelled = matches(column, rf"(?i)\s*({_SUMMARY})\s*")
        if not 0 < labelled.sum() <= len(cells) / 3:
            continue
        gaps = pd.concat([each.fillna("") == "" for each in texts], axis=1).sum(axis=1)
        if labelled.sum() == 1 or gaps[labelled].min() > gaps.median():
            warn(f"{place(column[labelled])}. Delete such rows if they sum up others.")
            return


def warn_if_misread(cells: pd.Series, notation: Notation) -> None:
    """Warn of labels that may be numbers, or dates in a spelling that is not known."""
    sample = cells.iloc[:: max(1, len(cells) // _SAMPLE)]
    if sample.nunique() <= 10:
        return
    numbers, others = notation.numbers(sample)
    labels = set(as_text(others))
    patterns = {re.sub(r"\d+", "0", label) for label in labels}
    mixed = numbers.count() > len(others) / 9 and numbers.nunique() > 10
    if len(others) and (mixed or len(labels) > max(10, 2 * len(patterns))):
        warn(
            f"{place(others)}, and is read as labels. {_PLAINLY} If not, --category "
            f"{quoted(cells.name)} ends this warning."
        )


def is_useless(column: Column, cells: pd.Series, notation: Notation) -> bool:
    """Whether a column is the same in every row, or a different label in each; says so if it is."""
    if column.type == "number":
        numbers, others = notation.numbers(cells)
        constant = others.empty and numbers.nunique(dropna=False) == 1
    elif column.type == "category":
        labels = spellings(cells)
        constant = len(column.categories) + labels.isna().any() == 1
        many = len(column.categories) >= min(MAX_CATEGORIES, 0.95 * len(cells))
        if many and labels.nunique() > 0.95 * len(cells):
            warn(
                f"Left out {quoted(column.name)}, which looks like an id: each row has its own, "
                f"such as {quoted(column.categories[0])}. {_PLAINLY}"
            )
            return True
    else:
        constant = cells.nunique(dropna=False) == 1
    if constant:
        note(f"Left out {quoted(column.name)}, which is empty or the same in every row.")
    return constant


def warn_of_suspects(
    X: pd.DataFrame, y: pd.Series, columns: Sequence[Column], target: Target
) -> None:
    """Warn of row numbers, and of any column that predicts the target by itself."""
    rows = np.random.default_rng(0).permutation(len(X))[:_SAMPLE]
    some_y = y.iloc[rows]
    # Ranks keep a few huge amounts from deciding the matter.
    truth = (pd.get_dummies(some_y) if target.classes else some_y.rank().to_frame()).to_numpy(float)
    for column in columns:
        name, values = quoted(column.name), X[column.name]
        if column.type == "number" and _is_row_number(values):
            warn(
                f"Column {name} looks like an id, and a model that learns from ids scores better "
                f"than it will predict. Leave it out with --drop {name}."
            )
        serials = column.type == "number" and 20_000 < values.min() < values.max() < 60_000
        if serials and _DATE_NAME.search(column.name):
            warn(
                f"Column {name} may hold a spreadsheet's day numbers, and is read as numbers. "
                "To have it read as dates, format it as dates before saving."
            )
        if (share := _explained(values.iloc[rows], truth)) >= _GIVEN_AWAY:
            warn(
                f"Column {name} may give the target away: alone it explains {share:.0%} of it. If "
                f"it is not known at the time of predicting, leave it out with --drop {name}."
            )


def _is_row_number(values: pd.Series) -> bool:
    if not (values.is_unique and (values == values.round()).all()):
        return False
    dense = values.max() - values.min() < 1.5 * len(values)
    return bool(dense or values.is_monotonic_increasing or _ID_NAME.search(str(values.name)))


def _explained(values: pd.Series, truth: np.ndarray) -> float:
    """Return the R² on half of the rows of a tree that was grown on the other half."""
    codes = pd.factorize(values, sort=True)[0].astype(np.float32)[:, None]
    half = len(codes) // 2
    tree = DecisionTreeRegressor(max_leaf_nodes=128, random_state=0).fit(codes[:half], truth[:half])
    held = truth[half:]
    spread = ((held - held.mean(axis=0)) ** 2).sum()
    missed = ((held - tree.predict(codes[half:]).reshape(held.shape)) ** 2).sum()
    return float(1 - missed / spread) if spread else 0.0
