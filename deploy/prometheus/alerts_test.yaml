rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one rejected batch alerts, and the alert ends
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="fit"}', values: 0+100x60}
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="unsplittable"}', values: _x20 1+0x40}
    alert_rule_test:
      - {eval_time: 15m, alertname: BatchfitBatchesRefused}
      - eval_time: 22m
        alertname: BatchfitBatchesRefused
        exp_alerts:
          - exp_labels: {severity: critical, topic: span, client_id: tracer}
            exp_annotations:
              summary: tracer sends batches that span cannot accept
              description: Run "batchfit report" for the cause and the remedy.
      - {eval_time: 45m, alertname: BatchfitBatchesRefused}
  - name: lasting splits and faults alert, and a passing fault does not
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="split"}', values: 0+5x90}
      - {series: 'batchfit_connection_faults_total{fault="broker_closed"}', values: 0 0 3+0x90}
      - {series: 'batchfit_connection_faults_total{fault="request_too_large"}', values: 0+2x90}
    alert_rule_test:
      - {eval_time: 30m, alertname: BatchfitBatchesSplit}
      - eval_time: 70m
        alertname: BatchfitBatchesSplit
        exp_alerts:
          - exp_labels: {severity: info, topic: span, client_id: tracer}
            exp_annotations:
              summary: tracer reaches span only through batchfit
              description: Run "batchfit report" for the client setting that fixes it.
      - eval_time: 13m
        alertname: BatchfitConnectionsFail
        exp_alerts:
          - exp_labels: {severity: warning, fault: request_too_large}
            exp_annotations:
              summary: Connections keep ending with request_too_large
              description: The proxy's log names the cause.
  - interval: 1m
    input_series:
      - {series: 'batchfit_journal_up{instance="down"}', values: 1 0x5}
      - {series: 'batchfit_journal_up{instance="failover"}', values: 1 1 1 1 0 1}
    alert_rule_test:
      - eval_time: 4m
        alertname: BatchfitJournalDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: down}
            exp_annotations:
              summary: down has no working journal
              description: Oversized batches of idempotent producers time out, or are not exactly-once across a restart. The proxy's log says which, and why.
  - interval: 1m
    input_series:
      - {series: 'batchfit_memory_waiting_connections{instance="full", pool="frames"}', values: 3x12}
      - {series: 'batchfit_memory_waiting_connections{instance="burst", pool="frames"}', values: 0x9 3 3 3}
    alert_rule_test:
      - eval_time: 11m
        alertname: BatchfitWaitsForMemory
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: Connections of full keep waiting for memory
              description: Run "batchfit report" for the client that holds the most, and the cause.
