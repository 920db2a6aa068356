name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # The API is compared with the release's commit.
          fetch-depth: 0
      # As root, so that the tests with other hosts run too.
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
