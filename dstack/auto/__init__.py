"""AutoStack: a raw table in, the best stack that the time allows out."""
