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
      - run: make test
        env:
          # torch's CPU build, which spares gigabytes of CUDA libraries
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
