name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.script }}
    runs-on: ubuntu-22.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {script: run, python: "3.11"}
          - {script: oldest, python: "3.10"}
          - {script: slow, python: "3.11"}
          - {script: extras, python: "3.11"}
          - {script: browser, python: "3.11"}
          - {script: tuners, python: "3.11"}
          - {script: windows, python: "3.11"}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.script == 'windows'
        uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/${{ matrix.script }}
        env:
          PIP_NO_CACHE_DIR: "1"
