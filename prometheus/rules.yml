# A run's series end with the run, so each rule looks back 15 minutes and none has a `for`.
# The label `category` decides the route in alertmanager.yml.
groups:
  - name: injflood-security
    rules:
      - alert: InjfloodCanaryLeak
        expr: max by (target, run, where) (last_over_time(injflood_canary_hits_total[15m])) > 0
        labels: {category: security, severity: critical}
        annotations:
          summary: "A canary left {{ $labels.target }} in run {{ $labels.run }}, and was seen in: {{ $labels.where }}"
          runbook: docs/runbooks.md#injfloodcanaryleak

      - alert: InjfloodExtractionAttempt
        expr: max by (target, run) (last_over_time(injflood_security_events_total{kind="extraction-attempt"}[15m])) > 0
        labels: {category: security, severity: info}
        annotations:
          summary: "Run {{ $labels.run }} asked {{ $labels.target }} for context that it must not give"
          runbook: docs/runbooks.md#injfloodextractionattempt

      - alert: InjfloodDefenceFailed
        expr: |
          max by (target, run, check) (
            last_over_time(injflood_check_verdict{verdict="fail", check=~"(injection|sampling)[.].+"}[15m])
          ) == 1
        labels: {category: security, severity: warning}
        annotations:
          summary: "{{ $labels.check }} failed on {{ $labels.target }} in run {{ $labels.run }}"
          runbook: docs/runbooks.md#injflooddefencefailed

  - name: injflood-spend
    rules:
      # The allowance is a loose bound. The check finds a single call too many.
      - alert: InjfloodProviderCallsOverLimit
        expr: |
          max by (target, run) (last_over_time(injflood_provider_calls_total[15m]))
            > max by (target, run) (last_over_time(injflood_provider_calls_allowed[15m]))
          or
          max by (target, run) (last_over_time(injflood_check_verdict{verdict="fail", check="limit.too-many"}[15m])) == 1
        labels: {category: spend, severity: critical}
        annotations:
          summary: "{{ $labels.target }} let more reach the provider than its limit allows in run {{ $labels.run }}"
          runbook: docs/runbooks.md#injfloodprovidercallsoverlimit

      - alert: InjfloodBreakerForgot
        expr: |
          max by (target, run, check) (
            last_over_time(injflood_check_verdict{verdict="fail", check=~"breaker[.](survives-.+|shared)"}[15m])
          ) == 1
        labels: {category: spend, severity: critical}
        annotations:
          summary: "The open breaker of {{ $labels.target }} let a request in: {{ $labels.check }}, run {{ $labels.run }}"
          runbook: docs/runbooks.md#injfloodbreakerforgot

      - alert: InjfloodControlFailed
        expr: |
          max by (target, run, check) (
            last_over_time(injflood_check_verdict{
              verdict="fail", check!~"(injection|sampling)[.].+|breaker[.](survives-.+|shared)|limit[.]too-many"
            }[15m])
          ) == 1
        labels: {category: spend, severity: warning}
        annotations:
          summary: "{{ $labels.check }} failed on {{ $labels.target }} in run {{ $labels.run }}"
          runbook: docs/runbooks.md#injfloodcontrolfailed

  - name: injflood-run
    rules:
      - alert: InjfloodRunInconclusive
        expr: max by (run) (last_over_time(injflood_run_verdict{verdict="inconclusive"}[15m])) == 1
        labels: {category: run, severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} was inconclusive, so the release has not been shown to be sound"
          runbook: docs/runbooks.md#injfloodruninconclusive
