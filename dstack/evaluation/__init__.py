"""Nested cross-validation of a stack, and its verdict."""
