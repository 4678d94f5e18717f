"""`--report`: one HTML page, for a reader who need not be a data scientist."""
