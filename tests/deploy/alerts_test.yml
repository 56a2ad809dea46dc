rule_files:
  - ../../deploy/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - name: SagaStuck counts a saga once across two workers, and resolves after a repair
    interval: 1m
    input_series:
      - series: sagas_currently_stuck{namespace="n", task_queue="q", saga="order", instance="a"}
        values: 0 1 1 1 0
      - series: sagas_currently_stuck{namespace="n", task_queue="q", saga="order", instance="b"}
        values: 0 1 1 1 0
    alert_rule_test:
      - { eval_time: 1m, alertname: SagaStuck, exp_alerts: [] }
      - eval_time: 3m
        alertname: SagaStuck
        exp_alerts:
          - exp_labels: { namespace: "n", task_queue: q, saga: order, severity: critical }
            exp_annotations:
              summary: "order: 1 waiting for an operator"
              action: "sagas list --needs-person, then sagas show ID"
      - { eval_time: 4m, alertname: SagaStuck, exp_alerts: [] }

  - name: SagaBlocked fires when a deployment blocks sagas
    interval: 1m
    input_series:
      - series: sagas_currently_blocked{namespace="n", task_queue="q", saga="order"}
        values: 0 4 4
    alert_rule_test:
      - eval_time: 2m
        alertname: SagaBlocked
        exp_alerts:
          - exp_labels: { namespace: "n", task_queue: q, saga: order, severity: critical }
            exp_annotations:
              summary: "order: 4 blocked by a failing workflow task"
              action: "sagas list --needs-person, then sagas show ID"

  - name: SagaGivenUp keeps firing for an hour after a worker restart resets the counter
    interval: 1m
    input_series:
      - series: sagas_failed_total{saga="order"}
        values: 0 0 1 0x70
    alert_rule_test:
      - { eval_time: 1m, alertname: SagaGivenUp, exp_alerts: [] }
      - eval_time: 30m
        alertname: SagaGivenUp
        exp_alerts:
          - exp_labels: { saga: order, severity: critical }
            exp_annotations:
              summary: "order: closed as FAILED or COMPENSATION_FAILED"
              action: "sagas list --needs-person, then sagas show ID"
      - { eval_time: 70m, alertname: SagaGivenUp, exp_alerts: [] }

  - name: CompensationFailing fires for a persistent failure but not for a transient one
    interval: 1m
    input_series:
      - series: sagas_compensations_failed_total{saga="order", step="release"}
        values: 1 2 3x20
      - series: sagas_compensations_failed_total{saga="order", step="refund"}
        values: 1+1x20
    alert_rule_test:
      - eval_time: 12m
        alertname: CompensationFailing
        exp_alerts:
          - exp_labels: { saga: order, step: refund, severity: warning }
            exp_annotations:
              summary: "order: refund is failing repeatedly"
              action: "Fix the service that the compensation calls. The compensation is still being retried."

  - name: SagasUnwatched fires after the last worker stops
    interval: 1m
    input_series:
      - series: sagas_in_flight{saga="order"}
        values: 0 0 0 0 stale
    alert_rule_test:
      - { eval_time: 3m, alertname: SagasUnwatched, exp_alerts: [] }
      - eval_time: 7m
        alertname: SagasUnwatched
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: "No worker exports the open-saga gauges, so the other alerts cannot fire"
              action: "Check that a worker is running and can reach Temporal."

  - name: SagaInterrupted counts a saga once across two workers, and resolves with the gauge
    interval: 1m
    input_series:
      - series: sagas_currently_interrupted{namespace="n", task_queue="q", saga="order", instance="a"}
        values: 0 2x5 0
      - series: sagas_currently_interrupted{namespace="n", task_queue="q", saga="order", instance="b"}
        values: 0 2x5 stale
    alert_rule_test:
      - { eval_time: 5m, alertname: SagaInterrupted, exp_alerts: [] }
      - eval_time: 6m
        alertname: SagaInterrupted
        exp_alerts:
          - exp_labels: { namespace: "n", task_queue: q, saga: order, severity: critical }
            exp_annotations:
              summary: "order: 2 terminated or timed out, and not dealt with"
              action: "sagas list --status interrupted, then sagas show ID"
      - { eval_time: 7m, alertname: SagaInterrupted, exp_alerts: [] }

  - name: SagaNotStarted counts a saga once across two workers, and resolves with the gauge
    interval: 1m
    input_series:
      - series: sagas_currently_unstarted{namespace="n", task_queue="q", saga="order", instance="a"}
        values: 0 2x1 0
      - series: sagas_currently_unstarted{namespace="n", task_queue="q", saga="order", instance="b"}
        values: 0 2x1 stale
    alert_rule_test:
      - { eval_time: 1m, alertname: SagaNotStarted, exp_alerts: [] }
      - eval_time: 2m
        alertname: SagaNotStarted
        exp_alerts:
          - exp_labels: { namespace: "n", task_queue: q, saga: order, severity: critical }
            exp_annotations:
              summary: "order: 2 not started by any worker on task queue q"
              action: "Start a worker that serves the saga on that task queue, or correct the saga name."
      - { eval_time: 3m, alertname: SagaNotStarted, exp_alerts: [] }

  - name: SagaOverdue counts a saga once across two workers, and resolves with the gauge
    interval: 1m
    input_series:
      - series: sagas_currently_overdue{namespace="n", task_queue="q", saga="order", instance="a"}
        values: 0 2x1 0
      - series: sagas_currently_overdue{namespace="n", task_queue="q", saga="order", instance="b"}
        values: 0 2x1 stale
    alert_rule_test:
      - { eval_time: 1m, alertname: SagaOverdue, exp_alerts: [] }
      - eval_time: 2m
        alertname: SagaOverdue
        exp_alerts:
          - exp_labels: { namespace: "n", task_queue: q, saga: order, severity: warning }
            exp_annotations:
              summary: "order: 2 retrying a compensation or a roll-forward step that keeps failing"
              action: "sagas list --needs-person --group-by saga,step,error, then fix the service that the step calls"
      - { eval_time: 3m, alertname: SagaOverdue, exp_alerts: [] }

  - name: SagaGaugesStale fires only if no worker of a task queue has fresh gauges
    interval: 1m
    input_series:
      - series: sagas_staleness_seconds{namespace="n", task_queue="q", instance="a"}
        values: 0+60x20
      - series: sagas_staleness_seconds{namespace="n", task_queue="q", instance="b"}
        values: 0x9 60+60x8 0
    alert_rule_test:
      - { eval_time: 9m, alertname: SagaGaugesStale, exp_alerts: [] }
      - eval_time: 18m
        alertname: SagaGaugesStale
        exp_alerts:
          - exp_labels: { namespace: "n", task_queue: q, severity: critical }
            exp_annotations:
              summary: "The gauges of task queue q are stale, so alerts may be missing"
              action: "Check that the workers can query Temporal's visibility store, and are not throttled."
      - { eval_time: 19m, alertname: SagaGaugesStale, exp_alerts: [] }
