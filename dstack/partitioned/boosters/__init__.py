"""Fit `lightgbm.dask` and `xgboost.dask` estimators, each fit on all the workers at once.

estimators  which models these are, and where they may stand
libraries   what differs between the two libraries
rows        a split's training rows, as a collection with one partition on each worker
workers     the state of a fit on a worker, by which it is watched and stopped
fit         the client's side: one fit at a time, started again if a worker is lost
"""
