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
  - name: a job that is split twice an hour alerts from its first split until an hour after its last
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="fit"}', values: 0+100x200}
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="split"}', values: _x70 1x29 2x29 3x70}
    alert_rule_test:
      - {eval_time: 69m, alertname: BatchfitBatchesSplit}
      - eval_time: 70m
        alertname: BatchfitBatchesSplit
        exp_alerts: &split
          - exp_labels: {severity: info, topic: span, client_id: tracer}
            exp_annotations:
              summary: tracer reaches span only through batchfit
              description: Run "batchfit report" for the client setting that fixes it.
      - {eval_time: 99m, alertname: BatchfitBatchesSplit, exp_alerts: *split}
      - {eval_time: 129m, alertname: BatchfitBatchesSplit, exp_alerts: *split}
      - {eval_time: 159m, alertname: BatchfitBatchesSplit, exp_alerts: *split}
      - {eval_time: 189m, alertname: BatchfitBatchesSplit, exp_alerts: *split}
      - {eval_time: 191m, alertname: BatchfitBatchesSplit}
  - name: the first split after a restart alerts, though the count has fallen
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="split"}', values: 7x90 stale _x8 1x10}
    alert_rule_test:
      - {eval_time: 90m, alertname: BatchfitBatchesSplit}
      - {eval_time: 101m, alertname: BatchfitBatchesSplit, exp_alerts: *split}
  - name: regrouped requests need the proxy too
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="regrouped"}', values: _x70 4x10}
    alert_rule_test:
      - {eval_time: 71m, alertname: BatchfitBatchesSplit, exp_alerts: *split}
  - name: bridged traffic alerts
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="bridged"}', values: _x70 1x70}
    alert_rule_test:
      - {eval_time: 69m, alertname: BatchfitBatchesBridged}
      - eval_time: 70m
        alertname: BatchfitBatchesBridged
        exp_alerts:
          - exp_labels: {severity: info, topic: span, client_id: tracer}
            exp_annotations:
              summary: tracer writes to span in a format that Kafka 4 takes only through batchfit
              description: Run "batchfit report" for the client version that fixes it.
      - {eval_time: 131m, alertname: BatchfitBatchesBridged}
  - name: a soft limit does not alert
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="flagged"}', values: _x5 1+5x90}
      - {series: 'batchfit_soft_limit_batches_total{topic="span",client_id="tracer",outcome="flagged"}', values: _x5 1+5x90}
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="unsplittable"}', values: _x5 1+5x90}
      - {series: 'batchfit_soft_limit_batches_total{topic="span",client_id="tracer",outcome="unsplittable"}', values: _x5 1+5x90}
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="split"}', values: _x5 1+5x90}
      - {series: 'batchfit_soft_limit_batches_total{topic="span",client_id="tracer",outcome="split"}', values: _x5 1+5x90}
    alert_rule_test:
      - {eval_time: 5m, alertname: BatchfitBatchesRefused}
      - {eval_time: 5m, alertname: BatchfitBatchesSplit}
      - {eval_time: 30m, alertname: BatchfitBatchesRefused}
      - {eval_time: 30m, alertname: BatchfitBatchesSplit}
      - {eval_time: 90m, alertname: BatchfitBatchesRefused}
      - {eval_time: 90m, alertname: BatchfitBatchesSplit}
  - name: one batch over the broker's limit alerts among those over a soft limit, and the alert ends
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="flagged"}', values: 5+5x19 106+5x40}
      - {series: 'batchfit_soft_limit_batches_total{topic="span",client_id="tracer",outcome="flagged"}', values: 5+5x60}
    alert_rule_test:
      - {eval_time: 19m, alertname: BatchfitBatchesRefused}
      - eval_time: 20m
        alertname: BatchfitBatchesRefused
        exp_alerts: &refused
          - exp_labels: {severity: critical, topic: span, client_id: tracer}
            exp_annotations:
              summary: tracer sends batches that span cannot accept
              description: Run "batchfit report" for the cause and the remedy.
      - {eval_time: 31m, alertname: BatchfitBatchesRefused}
  - name: a batch that batchfit rejects for a soft limit alerts, and only once
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="rejected"}', values: _x20 1x5}
      - {series: 'batchfit_soft_limit_batches_total{topic="span",client_id="tracer",outcome="rejected"}', values: _x20 1x5}
      - {series: 'batchfit_records_not_stored_total{topic="span",client_id="tracer",error="MESSAGE_TOO_LARGE"}', values: _x20 9x5}
    alert_rule_test:
      - {eval_time: 20m, alertname: BatchfitBatchesRefused, exp_alerts: *refused}
      - {eval_time: 20m, alertname: BatchfitRecordsNotStored}
  - name: a failed scrape does not bring back an old failure
    interval: 1m
    input_series:
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="flagged"}', values: 1x19 stale 1x30}
      - {series: 'batchfit_records_not_stored_total{topic="span",client_id="tracer",error="INVALID_RECORD"}', values: 1x19 stale 1x30}
    alert_rule_test:
      - {eval_time: 30m, alertname: BatchfitBatchesRefused}
      - {eval_time: 30m, alertname: BatchfitRecordsNotStored}
  - name: nor does a long gap between scrapes
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds', values: 0x60 _x7 0x30}
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="flagged"}', values: 3x60 _x7 3x30}
      - {series: 'batchfit_records_not_stored_total{topic="logs",client_id="tracer",error="INVALID_RECORD"}', values: 3x60 _x7 3x30}
    alert_rule_test:
      - {eval_time: 76m, alertname: BatchfitBatchesRefused}
      - {eval_time: 76m, alertname: BatchfitRecordsNotStored}
  - name: a failure after a restart alerts, though the count is what it was
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds', values: 0x70 stale 4290x30}
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="flagged"}', values: 1x70 stale 1x30}
      - {series: 'batchfit_batches_total{topic="span",client_id="tracer",outcome="split"}', values: 1x70 stale 1x30}
    alert_rule_test:
      - {eval_time: 70m, alertname: BatchfitBatchesRefused}
      - {eval_time: 74m, alertname: BatchfitBatchesRefused, exp_alerts: *refused}
      - {eval_time: 74m, alertname: BatchfitBatchesSplit, exp_alerts: *split}
      - {eval_time: 90m, alertname: BatchfitBatchesRefused}
  - name: a short job that Kafka 4 rejects alerts
    interval: 1m
    input_series:
      - {series: 'batchfit_connection_faults_total{fault="legacy_produce"}', values: 0x19 1x30}
      - {series: 'batchfit_connection_faults_total{fault="broker_closed"}', values: 0+1x50}
    alert_rule_test:
      - {eval_time: 19m, alertname: BatchfitRequestsRejected}
      - eval_time: 20m
        alertname: BatchfitRequestsRejected
        exp_alerts:
          - exp_labels: {severity: critical, fault: legacy_produce}
            exp_annotations:
              summary: "Brokers close connections on Produce requests: legacy_produce"
              description: Run "batchfit report" for the client and the remedy.
      - {eval_time: 31m, alertname: BatchfitRequestsRejected}
  - name: a rolling restart of the brokers does not alert
    interval: 1m
    input_series:
      - {series: 'batchfit_records_not_stored_total{topic="span",client_id="tracer",error="NOT_LEADER_FOR_PARTITION"}', values: 5x3 10x3 15x3 20x3 25x3 30x3}
    alert_rule_test:
      - {eval_time: 18m, alertname: BatchfitWritesKeepFailing}
  - name: a final error alerts at once, and a change of leader does not
    interval: 1m
    input_series:
      - {series: 'batchfit_records_not_stored_total{topic="span",client_id="tracer",error="INVALID_RECORD"}', values: _x20 500x30}
      - {series: 'batchfit_records_not_stored_total{topic="span",client_id="tracer",error="NOT_LEADER_FOR_PARTITION"}', values: _x18 10 20x30}
    alert_rule_test:
      - {eval_time: 19m, alertname: BatchfitRecordsNotStored}
      - eval_time: 20m
        alertname: BatchfitRecordsNotStored
        exp_alerts:
          - exp_labels: {severity: critical, topic: span, client_id: tracer, error: INVALID_RECORD}
            exp_annotations:
              summary: "Records of tracer were not stored in span: INVALID_RECORD"
              description: Run "batchfit report" for the cause and the remedy.
      - {eval_time: 31m, alertname: BatchfitRecordsNotStored}
      - {eval_time: 31m, alertname: BatchfitWritesKeepFailing}
  - name: resends that keep failing alert
    interval: 1m
    input_series:
      - {series: 'batchfit_records_not_stored_total{topic="span",client_id="tracer",error="NOT_ENOUGH_REPLICAS"}', values: 10x30}
      - {series: 'batchfit_failed_resends_total{topic="span",client_id="tracer",error="NOT_ENOUGH_REPLICAS"}', values: 1+60x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: BatchfitWritesKeepFailing}
      - eval_time: 12m
        alertname: BatchfitWritesKeepFailing
        exp_alerts:
          - exp_labels: {severity: critical, topic: span, client_id: tracer, error: NOT_ENOUGH_REPLICAS}
            exp_annotations:
              summary: "Writes of tracer to span keep failing: NOT_ENOUGH_REPLICAS"
              description: Run "batchfit report" for the cause and the remedy.
  - name: a dead proxy alerts in a job of any name, and neither a restart nor another program does
    interval: 1m
    input_series:
      - {series: 'up{job="pods",instance="dead"}', values: 1x4 0x60}
      - {series: 'batchfit_connections{job="pods",instance="dead"}', values: 3x4 stale}
      - {series: 'up{job="pods",instance="restarted"}', values: 1x6 0 1x60}
      - {series: 'batchfit_connections{job="pods",instance="restarted"}', values: 3x6 stale 3x60}
      - {series: 'up{job="pods",instance="database"}', values: 0x65}
    alert_rule_test:
      - {eval_time: 4m, alertname: BatchfitDown}
      - eval_time: 7m
        alertname: BatchfitDown
        exp_alerts: &dead
          - exp_labels: {severity: critical, job: pods, instance: dead}
            exp_annotations:
              summary: batchfit at dead does not respond
              description: Clients that connect through it cannot reach Kafka. If it was removed on purpose, remove these rules too.
      - {eval_time: 60m, alertname: BatchfitDown, exp_alerts: *dead}
  - name: the only proxy alerts once
    interval: 1m
    input_series:
      - {series: 'up{job="pods",instance="dead"}', values: 1x4 0x10}
      - {series: 'batchfit_connections{job="pods",instance="dead"}', values: 3x4 stale}
    alert_rule_test:
      - {eval_time: 10m, alertname: BatchfitDown, exp_alerts: *dead}
  - name: a proxy that never started alerts
    interval: 1m
    input_series:
      - {series: 'up{job="batchfit",instance="new"}', values: 0x10}
    alert_rule_test:
      - eval_time: 3m
        alertname: BatchfitDown
        exp_alerts:
          - exp_labels: {severity: critical, job: batchfit, instance: new}
            exp_annotations:
              summary: batchfit at new does not respond
              description: Clients that connect through it cannot reach Kafka. If it was removed on purpose, remove these rules too.
  - name: proxies that are no longer listed alert
    interval: 1m
    input_series:
      - {series: 'up{job="pods",instance="gone"}', values: 1x4 stale}
      - {series: 'batchfit_connections{job="pods",instance="gone"}', values: 3x4 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: BatchfitDown}
      - eval_time: 8m
        alertname: BatchfitDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No batchfit responds
              description: Clients that connect through it cannot reach Kafka. If it was removed on purpose, remove these rules too.
  - name: a dead cluster alerts
    interval: 1m
    input_series:
      - {series: 'batchfit_cluster_up{instance="cut-off"}', values: 1 0x5}
      - {series: 'batchfit_cluster_up{instance="starting"}', values: _x3 0 1 1}
    alert_rule_test:
      - eval_time: 4m
        alertname: BatchfitClusterDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: cut-off}
            exp_annotations:
              summary: cut-off reaches no broker
              description: Run "batchfit report" for the cause.
  - name: a store that keeps failing alerts, and one whose last request failed long ago does not
    interval: 1m
    input_series:
      - {series: 'batchfit_offload_store_up{instance="down",operation="get"}', values: 1 0x20}
      - {series: 'batchfit_offload_store_requests_total{instance="down",operation="get",result="failed"}', values: _ 5+5x20}
      - {series: 'batchfit_stubs_total{instance="down",topic="span",result="unreachable"}', values: _ 5+5x20}
      - {series: 'batchfit_offload_store_up{instance="idle",operation="put"}', values: 1 0x20}
      - {series: 'batchfit_offload_store_requests_total{instance="idle",operation="put",result="failed"}', values: _ 1x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: BatchfitOffloadStoreDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: down, operation: get}
            exp_annotations:
              summary: Each get of down to the offload store fails
              description: Batches with a record to offload time out, or consumers wait at a stub. Run "batchfit report" for the cause.
      - {eval_time: 10m, alertname: BatchfitConsumersWaitAtStubs}
  - name: consumers that wait alert though the store serves others
    interval: 1m
    input_series:
      - {series: 'batchfit_stubs_total{topic="span",result="unreachable"}', values: 5+5x20}
      - {series: 'batchfit_stubs_total{topic="blip",result="unreachable"}', values: 1 2x20}
    alert_rule_test:
      - eval_time: 7m
        alertname: BatchfitConsumersWaitAtStubs
        exp_alerts:
          - exp_labels: {severity: critical, topic: span}
            exp_annotations:
              summary: Consumers of span keep waiting for offloaded records
              description: Run "batchfit report" for the offset and the cause.
  - name: one offloaded record, one loss and one missing object each alert, and the alerts end
    interval: 1m
    input_series:
      - {series: 'batchfit_offloaded_records_total{topic="span"}', values: _x20 1x90}
      - {series: 'batchfit_offload_acks0_records_lost_total{topic="span",client_id="tracer"}', values: _x20 7x90}
      - {series: 'batchfit_stubs_total{topic="span",result="missing"}', values: _x20 1x90}
      - {series: 'batchfit_stubs_total{topic="span",result="resolved"}', values: 1+1x110}
    alert_rule_test:
      - {eval_time: 15m, alertname: BatchfitOffloadedRecordUnreadable}
      - eval_time: 22m
        alertname: BatchfitOffloadedRecordUnreadable
        exp_alerts:
          - exp_labels: {severity: critical, topic: span, result: missing}
            exp_annotations:
              summary: "A consumer of span did not get an offloaded record: missing"
              description: Run "batchfit report" for the offset and the remedy.
      - eval_time: 22m
        alertname: BatchfitOffloadLosesRecords
        exp_alerts:
          - exp_labels: {severity: critical, topic: span, client_id: tracer}
            exp_annotations:
              summary: Records that tracer sent to span with acks=0 were lost, as the offload store failed
              description: Run "batchfit report" for the cause and the remedy.
      - eval_time: 70m
        alertname: BatchfitRecordsOffloaded
        exp_alerts:
          - exp_labels: {severity: info, topic: span}
            exp_annotations:
              summary: span has offloaded records, so its consumers must read through batchfit
              description: Run "batchfit report" for the producers.
      - {eval_time: 45m, alertname: BatchfitOffloadedRecordUnreadable}
      - {eval_time: 45m, alertname: BatchfitOffloadLosesRecords}
      - {eval_time: 90m, alertname: BatchfitRecordsOffloaded}
