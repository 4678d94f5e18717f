name: Checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  project:
    name: Style, types, docs and installation
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint docs check-install
      - run: .venv/bin/mypy --platform win32
      - run: .venv/bin/mypy --platform darwin

  tests:
    name: Tests on ${{ matrix.system }}, ${{ matrix.versions.name }} versions
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-latest, macos-latest, windows-latest]
        versions:
          - { name: oldest, python: "3.11", resolution: lowest-direct }
          # The newest Python for which every library that the tests use has a wheel.
          - { name: newest, python: "3.14", resolution: highest }
    steps:
      - uses: actions/checkout@v5
        with:
          # Some tests run earlier releases, which they take from the history.
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.versions.python }}
      - name: Install OpenMP, which LightGBM and XGBoost need
        if: runner.os == 'macOS'
        run: brew install libomp
      - name: Install dstack and the test libraries
        env:
          RESOLUTION: ${{ matrix.versions.resolution }}
        run: |
          python -m pip install uv
          uv pip install --system --resolution "$RESOLUTION" --editable ".[dev]"
      - name: Run the tests
        env:
          DSTACK_DRAWS: "25"
          NUMBA_DISABLE_JIT: "0"
        run: python -m pytest --quiet --numprocesses auto --dist worksteal
