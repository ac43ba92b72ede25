name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # Compiling every installed module would add minutes to the installation.
      PIP_COMPILE: "0"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # Without these, the tests that open the report in a browser or compile its tables are skipped.
      - name: Install TeX, and check for Chromium
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends texlive-latex-base
          chromium --version  # GitHub's image comes with it.
      - run: make test
