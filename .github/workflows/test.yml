name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  ROWFEED_WERROR: "ON"

jobs:
  test:
    name: make ${{ matrix.target }} on Python ${{ matrix.python }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: test, python: "3.11" }
          - { target: test, python: "3.13" }
          - { target: test-oldest, python: "3.11" }
    env:
      # The downloads are several gigabytes, and a runner has little disk.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.target == 'test'
        run: make test
      - if: matrix.target == 'test-oldest'
        run: make test-oldest

  core:
    name: The core on threads, other processors and clang
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: sudo apt-get update && sudo apt-get install --yes clang libclang-rt-dev g++-aarch64-linux-gnu qemu-user
      - run: make test-threads test-arm test-old-x86 fuzz FUZZ_RUNS=100000
