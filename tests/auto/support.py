"""Small raw tables for AutoStack's tests."""

import numpy as np
import pandas as pd

QUICK = ["linear", "extra-trees"]


def raw_table(n=160, seed=0):
    """Return a table with every type of column and some gaps, and a number that depends on all."""
    rng = np.random.default_rng(seed)
    size, colour = rng.normal(size=n), rng.choice(["red", "Green", "blue"], n)
    day, mood = rng.integers(0, 700, n), rng.choice(["splendid", "dreadful"], n)
    words = ["the", "parcel", "came", "late", "box", "was", "door", "left", "by", "driver"]
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(n) < 0.05, np.nan, size),
            "colour": np.where(rng.random(n) < 0.05, None, colour),
            "since": (pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D")).strftime("%Y-%m-%d"),
            "remark": [" ".join([each, *rng.choice(words, 4)]) for each in mood],
        }
    )
    y = size + 2 * (colour == "red") + day / 200 + 2 * (mood == "splendid")
    return X, y + rng.normal(0, 0.1, n)


def numbers(n=120, seed=0):
    """Return three columns of numbers, and a number that depends on two."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=list("abc"))
    return X, (X.a + np.abs(X.b) + rng.normal(0, 0.3, n)).to_numpy()
