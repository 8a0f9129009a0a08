name: Newest dependencies
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: tools/check_wheel.sh python
      # nbdev needs the pinned fastcore, so this tries what users install: the library, without the notebook tools.
      - run: pip install ".[ctranslate2,wandb,tensorboard]" pytest pytest-xdist hypothesis
      - run: pytest -q -n auto --ignore tests/test_project.py --ignore tests/test_benchmarks.py
        env:
          OMP_NUM_THREADS: "1"
