groups:
  - name: batchfit
    rules:
      - alert: BatchfitBatchesRefused
        # A series starts at 1, which increase() does not see, so one that is new counts too.
        expr: >-
          sum by (topic, client_id) (
            increase(batchfit_batches_total{outcome=~"flagged|rejected|unsplittable|ended"}[10m]) > 0
            or (batchfit_batches_total{outcome=~"flagged|rejected|unsplittable|ended"} unless batchfit_batches_total offset 10m)
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.client_id }} sends batches that {{ $labels.topic }} cannot accept"
          description: Run "batchfit report" for the cause and the remedy.
      - alert: BatchfitBatchesSplit
        expr: sum by (topic, client_id) (rate(batchfit_batches_total{outcome=~"split|compressed"}[10m])) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.client_id }} reaches {{ $labels.topic }} only through batchfit"
          description: Run "batchfit report" for the client setting that fixes it.
      - alert: BatchfitConnectionsFail
        expr: sum by (fault) (rate(batchfit_connection_faults_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Connections keep ending with {{ $labels.fault }}"
          description: The proxy's log names the cause.
      - alert: BatchfitJournalDown
        expr: batchfit_journal_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no working journal"
          description: Oversized batches of idempotent producers time out, or are not exactly-once across a restart. The proxy's log says which, and why.
      - alert: BatchfitWaitsForMemory
        expr: sum by (instance) (batchfit_memory_waiting_connections) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Connections of {{ $labels.instance }} keep waiting for memory"
          description: Run "batchfit report" for the client that holds the most, and the cause.
