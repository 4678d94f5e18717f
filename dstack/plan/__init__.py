"""Turn models, folds and data into a plan of jobs."""
