"""The command line: a thin layer over the library. Nothing here is public to Python code.

    file -> table -> columns -> training rows -> stack -> model file -> predictions, report

A table is read as text, and `columns` turns it into values in one way for `fit` and `predict`
alike. The stack is made of other libraries' parts, so no model file names this package.
"""
