# Runs the tests on each supported kind of machine, and with the oldest Python and torch.
name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11", torch: "2.13.0" }
          - { os: ubuntu-24.04, python: "3.10", torch: "2.10.0" }
          - { os: ubuntu-24.04-arm, python: "3.11", torch: "2.13.0" }
          - { os: macos-15, python: "3.11", torch: "2.13.0" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    env:
      PYDEVSYNC_BUILD: cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Install the CPU build of torch, which virtual GPUs need
        run: |
          pip install uv
          uv pip install --system --torch-backend=cpu torch==${{ matrix.torch }}
      - run: pip install -e ".[test]"
      - run: pydevsync selftest
      - run: pytest -n 2 -m "not slow"
      - run: pytest -n 2 -m slow
