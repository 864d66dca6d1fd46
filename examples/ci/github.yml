# Copy this to .github/workflows/. See docs/ci.md.
name: injflood

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Install injflood
        env:
          REQUIREMENT: ${{ vars.INJFLOOD_REQUIREMENT }} # a wheel's address, or git+https://...@COMMIT
        run: pip install "$REQUIREMENT"

      - name: Start the target
        run: ./start-gateway.sh # yours: on loopback, with http://127.0.0.1:9900 as its model provider

      - name: Run
        run: injflood run plan.toml --out run

      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('run/summary.md') != '' }}
        run: cat run/summary.md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: injflood
          path: |
            run
            !run/transcripts.jsonl

      - name: Fetch the last good run of main
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        uses: actions/cache/restore@v4
        with:
          path: baseline
          key: injflood-${{ github.event.pull_request.base.sha }}
          restore-keys: injflood-

      - name: Compare
        if: ${{ !cancelled() && hashFiles('baseline/report.json') != '' && hashFiles('run/report.json') != '' }}
        run: injflood compare baseline run

      - name: Make this run the baseline
        if: github.event_name == 'push'
        run: mkdir baseline && cp run/report.json run/plan.json baseline

      - uses: actions/cache/save@v4
        if: github.event_name == 'push'
        with:
          path: baseline
          key: injflood-${{ github.sha }}
