"""CPU seconds to read a CSV file into checked, typed columns, beside `pandas.read_csv`.

python -m benchmarks.reading [--quick]
"""

from __future__ import annotations

import argparse
import csv
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tabulate import tabulate

from dstack.cli.fit import read_table
from dstack.cli.tables.table import Dialect
from dstack.cli.training import Request

TARGET = 4
"""The most times the cost of pandas that reading may take."""


def tables(rows: int) -> dict[str, tuple[pd.DataFrame, dict[str, Any]]]:
    """Return tables of 20 columns, each with the way in which it is written."""
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(rows, 19))).add_prefix("x")
    numbers["y"] = rng.integers(2, size=rows)
    short = numbers.round(3)
    mixed = short.mask(rng.random(short.shape) < 0.03).assign(
        **{f"x{i}": rng.integers(500, size=rows) for i in range(4)},
        **{f"x{i}": rng.choice([f"kind {c}" for c in "abcdefgh"], rows) for i in range(4, 9)},
        x9=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1500, size=rows), "D"),
        y=rng.choice(["yes", "no"], rows),
    )
    return {
        "numbers, 17 digits": (numbers, {}),
        "numbers, 3 decimals": (short, {}),
        "numbers, labels, dates and missing values": (mixed, {}),
        "the same, all quoted": (mixed, {"quoting": csv.QUOTE_ALL}),
        "the same, with ; and decimal commas": (mixed, {"sep": ";", "decimal": ","}),
    }


def cpu_seconds(function: Callable[[], Any], repeats: int) -> float:
    """Return the least CPU time of some calls, over all threads."""
    seconds = []
    for _ in range(repeats):
        began = time.process_time()
        with redirect_stderr(StringIO()), warnings.catch_warnings(action="ignore"):
            function()
        seconds.append(time.process_time() - began)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2,000 rows, to see that it runs")
    rows, repeats = (2_000, 1) if parser.parse_args().quick else (100_000, 3)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        request = Request(str(path), "y", Path(folder, "model.dstack"))
        for name, (frame, style) in tables(rows).items():
            frame.to_csv(path, index=False, **style)
            theirs = cpu_seconds(partial(pd.read_csv, path, **style), repeats)
            ours = cpu_seconds(partial(read_table, request, Dialect()), repeats)
            results.append([name, theirs, ours, ours / theirs, ours / theirs <= TARGET])
    header = [f"{rows:,} x 20", "pandas", "dstack", "ratio", f"within {TARGET}"]
    print(tabulate(results, header, tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
