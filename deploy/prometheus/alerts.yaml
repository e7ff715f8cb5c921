# A series appears with its first batch, which rate() and increase() do not see. So the rules that must not miss one batch
# ask whether a count is above 0 and other than it was a while ago. last_over_time() keeps a failed scrape from making a
# series look new, and so does the last line of the critical ones after a longer gap. Where the proxy has started in that while, every count
# is new. Batches that were over only --limit or a rule are subtracted from the count.
groups:
  - name: batchfit
    rules:
      - alert: BatchfitDown
        # The job may have any name. The last line is for proxies that service discovery no longer lists.
        expr: >-
          (up == 0 and on (job, instance) last_over_time(batchfit_connections[1d]))
          or up{job=~".*batchfit.*"} == 0
          or (absent(batchfit_connections) unless on () up{job=~".*batchfit.*"} == 0
            unless on () (up == 0 and on (job, instance) last_over_time(batchfit_connections[1d])))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ with $labels.instance }}batchfit at {{ . }} does not respond{{ else }}No batchfit responds{{ end }}'
          description: Clients that connect through it cannot reach Kafka. If it was removed on purpose, remove these rules too.
      - alert: BatchfitClusterDown
        expr: batchfit_cluster_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} reaches no broker"
          description: Run "batchfit report" for the cause.
      - alert: BatchfitBatchesRefused
        # A batch that batchfit itself rejects counts, whichever limit it was over.
        expr: >-
          sum by (topic, client_id) (
            (batchfit_batches_total{outcome=~"flagged|rejected|unsplittable|ended"} - batchfit_soft_limit_batches_total{outcome=~"flagged|unsplittable"}
              or batchfit_batches_total{outcome=~"flagged|rejected|unsplittable|ended"}) > 0
            unless
            ((batchfit_batches_total{outcome=~"flagged|rejected|unsplittable|ended"} - batchfit_soft_limit_batches_total{outcome=~"flagged|unsplittable"}
              or batchfit_batches_total{outcome=~"flagged|rejected|unsplittable|ended"})
              == (last_over_time(batchfit_batches_total{outcome=~"flagged|rejected|unsplittable|ended"}[5m] offset 10m)
                - last_over_time(batchfit_soft_limit_batches_total{outcome=~"flagged|unsplittable"}[5m] offset 10m)
              or last_over_time(batchfit_batches_total{outcome=~"flagged|rejected|unsplittable|ended"}[5m] offset 10m))
              unless on (job, instance) process_start_time_seconds > time() - 600)
            unless on (job, instance) (process_start_time_seconds < time() - 900 unless last_over_time(process_start_time_seconds[5m] offset 10m))
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.client_id `(no client id)` }} sends batches that {{ $labels.topic }} cannot accept"
          description: Run "batchfit report" for the cause and the remedy.
      - alert: BatchfitRecordsNotStored
        # This leaves out the errors that clients retry, as after a change of leader.
        expr: >-
          sum by (topic, client_id, error) (
            batchfit_records_not_stored_total{error!~"NO_RESPONSE|REQUEST_TIMED_OUT|NETWORK_EXCEPTION|.*LEADER.*|NOT_ENOUGH_REPLICAS.*|UNKNOWN_TOPIC.*|KAFKA_STORAGE_ERROR|OUT_OF_ORDER_SEQUENCE_NUMBER|UNKNOWN_PRODUCER_ID|CONCURRENT_TRANSACTIONS|.*COORDINATOR.*|THROTTLING_QUOTA_EXCEEDED"}
            unless (batchfit_records_not_stored_total == last_over_time(batchfit_records_not_stored_total[5m] offset 10m)
              unless on (job, instance) process_start_time_seconds > time() - 600)
            unless on (job, instance) (process_start_time_seconds < time() - 900 unless last_over_time(process_start_time_seconds[5m] offset 10m))
          ) unless on (topic, client_id) ALERTS{alertname="BatchfitBatchesRefused"}
        labels: {severity: critical}
        annotations:
          summary: "Records of {{ or $labels.client_id `(no client id)` }} were not stored in {{ $labels.topic }}: {{ $labels.error }}"
          description: Run "batchfit report" for the cause and the remedy.
      - alert: BatchfitWritesKeepFailing
        expr: >-
          sum by (topic, client_id, error) (
            rate(batchfit_records_not_stored_total[2m]) > 0 or rate(batchfit_failed_resends_total[2m]) > 0
          ) unless on (topic, client_id) ALERTS{alertname=~"BatchfitBatchesRefused|BatchfitRecordsNotStored"}
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Writes of {{ or $labels.client_id `(no client id)` }} to {{ $labels.topic }} keep failing: {{ $labels.error }}"
          description: Run "batchfit report" for the cause and the remedy.
      - alert: BatchfitRequestsRejected
        # The broker closes the connection in place of an error, so the records count under NO_RESPONSE.
        expr: >-
          sum by (instance, fault) (
            batchfit_connection_faults_total{fault=~"legacy_produce|request_too_large"} > 0
            unless (batchfit_connection_faults_total == last_over_time(batchfit_connection_faults_total[5m] offset 10m)
              unless on (job, instance) process_start_time_seconds > time() - 600)
            unless on (job, instance) (process_start_time_seconds < time() - 900 unless last_over_time(process_start_time_seconds[5m] offset 10m))
          )
        labels: {severity: critical}
        annotations:
          summary: "Brokers close connections on Produce requests: {{ $labels.fault }}"
          description: Run "batchfit report" for the client and the remedy.
      - alert: BatchfitBatchesSplit
        expr: >-
          sum by (topic, client_id) (
            (batchfit_batches_total{outcome=~"split|compressed|regrouped"} - batchfit_soft_limit_batches_total
              or batchfit_batches_total{outcome=~"split|compressed|regrouped"}) > 0
            unless
            ((batchfit_batches_total{outcome=~"split|compressed|regrouped"} - batchfit_soft_limit_batches_total
              or batchfit_batches_total{outcome=~"split|compressed|regrouped"})
              == (last_over_time(batchfit_batches_total{outcome=~"split|compressed|regrouped"}[5m] offset 1h)
                - last_over_time(batchfit_soft_limit_batches_total[5m] offset 1h)
              or last_over_time(batchfit_batches_total{outcome=~"split|compressed|regrouped"}[5m] offset 1h))
              unless on (job, instance) process_start_time_seconds > time() - 3600)
          )
        labels: {severity: info}
        annotations:
          summary: "{{ or $labels.client_id `(no client id)` }} reaches {{ $labels.topic }} only through batchfit"
          description: Run "batchfit report" for the client setting that fixes it.
      - alert: BatchfitBatchesBridged
        expr: >-
          sum by (topic, client_id) (
            batchfit_batches_total{outcome="bridged"}
            unless (batchfit_batches_total{outcome="bridged"} == last_over_time(batchfit_batches_total{outcome="bridged"}[5m] offset 1h)
              unless on (job, instance) process_start_time_seconds > time() - 3600)
          )
        labels: {severity: info}
        annotations:
          summary: "{{ or $labels.client_id `(no client id)` }} writes to {{ $labels.topic }} in a format that Kafka 4 takes only through batchfit"
          description: Run "batchfit report" for the client version that fixes it.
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
      - alert: BatchfitOffloadStoreDown
        # The gauge keeps the result of the latest request, so this also asks that requests go on failing.
        expr: >-
          batchfit_offload_store_up == 0
          and ignoring (result) rate(batchfit_offload_store_requests_total{result="failed"}[2m]) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Each {{ $labels.operation }} of {{ $labels.instance }} to the offload store fails"
          description: Batches with a record to offload time out, or consumers wait at a stub. Run "batchfit report" for the cause.
      - alert: BatchfitOffloadLosesRecords
        expr: >-
          sum by (topic, client_id) (
            batchfit_offload_acks0_records_lost_total
            unless (batchfit_offload_acks0_records_lost_total == last_over_time(batchfit_offload_acks0_records_lost_total[5m] offset 10m)
              unless on (job, instance) process_start_time_seconds > time() - 600)
            unless on (job, instance) (process_start_time_seconds < time() - 900 unless last_over_time(process_start_time_seconds[5m] offset 10m))
          )
        labels: {severity: critical}
        annotations:
          summary: "Records that {{ or $labels.client_id `(no client id)` }} sent to {{ $labels.topic }} with acks=0 were lost, as the offload store failed"
          description: Run "batchfit report" for the cause and the remedy.
      - alert: BatchfitOffloadedRecordUnreadable
        expr: >-
          sum by (topic, result) (
            batchfit_stubs_total{result=~"missing|passed|too_large"}
            unless (batchfit_stubs_total == last_over_time(batchfit_stubs_total[5m] offset 10m)
              unless on (job, instance) process_start_time_seconds > time() - 600)
            unless on (job, instance) (process_start_time_seconds < time() - 900 unless last_over_time(process_start_time_seconds[5m] offset 10m))
          )
        labels: {severity: critical}
        annotations:
          summary: "A consumer of {{ $labels.topic }} did not get an offloaded record: {{ $labels.result }}"
          description: Run "batchfit report" for the offset and the remedy.
      - alert: BatchfitConsumersWaitAtStubs
        expr: >-
          sum by (topic) (rate(batchfit_stubs_total{result="unreachable"}[2m])) > 0
          unless on () ALERTS{alertname="BatchfitOffloadStoreDown", operation="get"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Consumers of {{ $labels.topic }} keep waiting for offloaded records"
          description: Run "batchfit report" for the offset and the cause.
      - alert: BatchfitRecordsOffloaded
        expr: >-
          sum by (topic) (
            batchfit_offloaded_records_total
            unless (batchfit_offloaded_records_total == last_over_time(batchfit_offloaded_records_total[5m] offset 1h)
              unless on (job, instance) process_start_time_seconds > time() - 3600)
          )
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.topic }} has offloaded records, so its consumers must read through batchfit"
          description: Run "batchfit report" for the producers.
      - alert: BatchfitWaitsForMemory
        expr: sum by (instance) (batchfit_memory_waiting_connections) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Connections of {{ $labels.instance }} keep waiting for memory"
          description: Run "batchfit report" for the client that holds the most, and the cause.
