"""Sphinx's settings. `make docs` builds the site, and needs no network."""

import dstack

project = "dstack"
release = version = dstack.__version__

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc", "sphinx.ext.autosummary"]
exclude_patterns = ["_build"]
templates_path = ["_templates"]

# Headings get the anchors that GitHub gives them, so that one link works in both places.
myst_heading_anchors = 4

# `name` in a docstring is code, as it is in Markdown.
default_role = "literal"
smartquotes = False  # quotes in a docstring are Python's
autodoc_typehints = "none"  # the docstrings give the types
numpydoc_show_class_members = False  # the class template lists the methods

html_theme = "furo"
html_title = f"dstack {release}"
html_show_copyright = False
html_copy_source = False
