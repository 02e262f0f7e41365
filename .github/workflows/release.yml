# A tag vVERSION builds and tests the wheels, and drafts a GitHub release that holds them.
# Started by hand, it only builds and tests.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: ls "dist/pyguard_middleware-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        system: [manylinux, musllinux]
        include:
          - { runner: macos-15, system: macosx }
          - { runner: macos-15-intel, system: macosx }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # [tool.cibuildwheel] in pyproject.toml lists the Pythons, and the tests that each wheel runs.
      - run: pipx run 'cibuildwheel~=4.4' --output-dir dist
        env:
          CIBW_SKIP: ${{ matrix.system == 'musllinux' && '*-manylinux_*' || '*-musllinux_*' }}
      - uses: actions/upload-artifact@v6
        with:
          name: ${{ matrix.system }}-${{ matrix.runner }}
          path: dist/*.whl
          if-no-files-found: error

  windows:
    needs: sdist
    runs-on: windows-2025
    timeout-minutes: 10
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: sdist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - name: Check that an install fails, and points to WSL
        shell: bash
        run: |
          if python -m pip install ./*.tar.gz > output.txt 2>&1; then exit 1; fi
          cat output.txt
          grep -q "install it in WSL" output.txt

  release:
    needs: [wheels, windows]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          path: dist
          merge-multiple: true
      - run: pipx run twine check --strict dist/*
      - if: github.event_name == 'push'
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
