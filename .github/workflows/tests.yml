name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the headers for the NVMe tests
        run: sudo apt-get update && sudo apt-get install --yes libaio-dev
      - run: .ci/run
        env:
          # torch's default wheels bring several gigabytes of CUDA.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - name: Put the size of the change in the summary
        if: ${{ !cancelled() && hashFiles('build/review/fork.stat') != '' }}
        run: |
          {
            echo '### The change to the release'
            echo 'The artifact "review" has the diff and the series of patches.'
            echo '```'
            cat build/review/fork.stat
            echo '```'
          } >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: review
          path: build/review

  gpu:
    # GPU_RUNNER is a repository variable: the label of a runner with four GPUs. Without it the job would wait for a
    # day. Code from someone else's pull request does not run on that machine.
    if: >-
      vars.GPU_RUNNER != '' &&
      (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: ${{ vars.GPU_RUNNER }}
    timeout-minutes: 180
    env:
      TORCH_EXTENSIONS_DIR: ${{ github.workspace }}/build/torch_extensions
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: nvidia-smi
      - run: make setup gpu-check
      - if: always()
        run: cat build/gpu-check.md >> "$GITHUB_STEP_SUMMARY"
      - run: make test WORKERS=0 ARGS="-m multigpu --require-nccl"
