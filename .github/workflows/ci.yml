name: CI

on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make test
      - name: Every suite, on the newest torch
        if: ${{ !cancelled() && contains(fromJSON('["schedule", "workflow_dispatch"]'), github.event_name) }}
        run: make test-torch TORCH=newest

  laptops:
    name: A generated project on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
        working-directory: build/my_experiment
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Generate the project
        working-directory: .
        run: |
          pip install cookiecutter
          cookiecutter . --no-input --output-dir build
      - run: pip install -e ".[dev]"
      - name: Train with a data worker, continue the run, and use its checkpoint
        run: |
          python -m my_experiment train workers=1 trainer.max_steps=10
          python -m my_experiment train workers=1 trainer.max_steps=20
          python -m my_experiment evaluate runs/default/checkpoints/best.ckpt
          python -m my_experiment predict runs/default/checkpoints/best.ckpt samples/val --out out
      - run: pytest
      - run: mypy

  cuda:
    name: torch's CUDA build on the null driver
    if: ${{ contains(fromJSON('["schedule", "workflow_dispatch"]'), github.event_name) }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - run: make test-cuda
