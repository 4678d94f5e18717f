"""What dstack does to any estimator: clone, seed, route metadata, relabel, cap its threads."""
