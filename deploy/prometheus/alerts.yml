# Each worker reports gauges for its entire task queue or namespace. Aggregate with max, not sum.
groups:
  - name: sagas
    rules:
      - alert: SagaStuck
        expr: max by (namespace, task_queue, saga) (sagas_currently_stuck) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.saga }}: {{ $value }} waiting for an operator"
          action: "sagas list --needs-person, then sagas show ID"

      - alert: SagaBlocked
        expr: max by (namespace, task_queue, saga) (sagas_currently_blocked) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.saga }}: {{ $value }} blocked by a failing workflow task"
          action: "sagas list --needs-person, then sagas show ID"

      # The delay lets a recovery that starts automatically clear the saga first.
      - alert: SagaInterrupted
        expr: max by (namespace, task_queue, saga) (sagas_currently_interrupted) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.saga }}: {{ $value }} terminated or timed out, and not dealt with"
          action: "sagas list --status interrupted, then sagas show ID"

      - alert: SagaNotStarted
        expr: max by (namespace, task_queue, saga) (sagas_currently_unstarted) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.saga }}: {{ $value }} not started by any worker on task queue {{ $labels.task_queue }}"
          action: "Start a worker that serves the saga on that task queue, or correct the saga name."

      - alert: SagaOverdue
        expr: max by (namespace, task_queue, saga) (sagas_currently_overdue) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.saga }}: {{ $value }} retrying a compensation or a roll-forward step that keeps failing"
          action: "sagas list --needs-person --group-by saga,step,error, then fix the service that the step calls"

      - alert: SagaGivenUp
        expr: sum by (saga) (increase(sagas_failed_total[1h])) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.saga }}: closed as FAILED or COMPENSATION_FAILED"
          action: "sagas list --needs-person, then sagas show ID"

      # A compensation is retried for an hour before its saga is STUCK. This alert fires earlier.
      - alert: CompensationFailing
        expr: sum by (saga, step) (increase(sagas_compensations_failed_total[3m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.saga }}: {{ $labels.step }} is failing repeatedly"
          action: "Fix the service that the compensation calls. The compensation is still being retried."

      # One worker with fresh gauges is enough for the alerts above.
      - alert: SagaGaugesStale
        expr: min by (namespace, task_queue) (sagas_staleness_seconds) > 300
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The gauges of task queue {{ $labels.task_queue }} are stale, so alerts may be missing"
          action: "Check that the workers can query Temporal's visibility store, and are not throttled."

      - alert: SagasUnwatched
        expr: absent(sagas_in_flight)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No worker exports the open-saga gauges, so the other alerts cannot fire"
          action: "Check that a worker is running and can reach Temporal."
