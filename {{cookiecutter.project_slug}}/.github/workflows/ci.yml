name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest # no GPU: the tests use virtual ones
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      - name: Install torch's CPU build, which spares gigabytes of CUDA libraries
        run: |
          python -m venv .venv
          .venv/bin/pip install "torch>=2.11,<2.17" --index-url https://download.pytorch.org/whl/cpu
      - run: make test
