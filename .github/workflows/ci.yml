name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: docs
          path: build/docs

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    env:
      PYTORCH_MPS_HIGH_WATERMARK_RATIO: "0.0" # the hosted Macs report too little memory for MPS to start
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install -e '.[test]'
      - name: Run each method, in the system's own encoding
        run: |
          brief=(--trainer.max_epochs 1 --trainer.limit_train_batches 5 --trainer.default_root_dir 'runs/猫')
          lightning-autonet run --config enas/digits "${brief[@]}" --retrain.trainer.max_epochs 1
          lightning-autonet run --config matching/glyphs "${brief[@]}"
          lightning-autonet compare --config randwire/digits "${brief[@]}" --study.seeds 2 --study.workers 2
      - name: Run the tests that need no pipes, links or process groups
        env:
          PYTHONUTF8: "1" # for the files that the tests themselves read
        run: >
          env -u CI pytest -n auto --dist worksteal tests/core tests/enas tests/randwire tests/matching
          tests/test_contract.py tests/test_modules.py tests/test_stored.py
          tests/experiments/test_platforms.py tests/experiments/test_python.py
