"""Run a plan's jobs as Dask tasks and yield their outcomes. Knows nothing of stacking.

Worker processes import this package, so it imports nothing itself: `run.run` is the way in.
"""
