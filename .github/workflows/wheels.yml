# Builds a wheel for each desktop, and runs it there. pyproject.toml has cibuildwheel's settings.
name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: manylinux_x86_64, runner: ubuntu-24.04 }
          - { platform: manylinux_aarch64, runner: ubuntu-24.04-arm }
          - { platform: win_amd64, runner: windows-2025 }
          - { platform: macosx_arm64, runner: macos-15 }
          - { platform: macosx_x86_64, runner: macos-15-intel }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Put MSVC on the path
        if: runner.os == 'Windows'
        uses: ilammy/msvc-dev-cmd@v1
      - uses: pypa/cibuildwheel@v4.2.0
        env:
          # One wheel serves every Python. It is built once, and run on the oldest and a recent one.
          CIBW_BUILD: cp310-${{ matrix.platform }} cp314-${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.platform }}
          path: wheelhouse/*.whl
          if-no-files-found: error
      - name: Check that the wheel is under 6 MB
        shell: bash
        run: test "$(cat wheelhouse/*.whl | wc -c)" -lt 6000000
