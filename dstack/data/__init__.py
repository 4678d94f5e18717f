"""Rows and labels of the containers that users bring."""
