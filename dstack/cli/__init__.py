"""The command line: it reads files and prints, and holds no modelling. Nothing here is public.

    file -> table -> typed rows -> AutoStack -> model file -> predictions, scores, report

`tables/` reads cells as text. `dstack.data` turns them into values by the model's schema, in the
same way for `fit`, `predict`, `score` and Python. No model file names this package.
"""
