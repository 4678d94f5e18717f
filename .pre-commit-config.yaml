# The hooks use the tools of the active environment, so they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^dstack/.*\.py$
        pass_filenames: false
      - id: lint-imports
        name: direction of imports
        entry: lint-imports
        language: system
        files: ^dstack/.*\.py$
        pass_filenames: false
