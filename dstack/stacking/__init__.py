"""The two estimators, and the steps of their `fit` and `predict`."""
