"""A fitted stack: what predicting needs, what was held out, and its export."""
