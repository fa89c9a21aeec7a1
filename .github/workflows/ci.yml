name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # .ci/run wants Debian and root. The cluster tests make a network namespace, and Ray needs /dev/shm.
    container:
      image: python:3.11-bookworm
      options: --privileged --shm-size=4g
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/sbin/micromamba
          init-shell: none
      - run: .ci/run
        env:
          UV_TORCH_BACKEND: cpu
