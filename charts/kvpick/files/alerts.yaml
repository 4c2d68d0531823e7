# A Prometheus rule file. The chart narrows each `job=~".*kvpick.*"` to its own release.
# Only a deployment with several pools has the label `pool`, and grouping by a missing label changes nothing.
groups:
  - name: kvpick
    rules:
      - alert: KvpickDown
        expr: absent(kvpick_ready{job=~".*kvpick.*"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready, so requests are refused or routed without regard to the cache.
      - alert: KvpickNoEndpoints
        expr: sum by (namespace, job, pool) (rate(kvpick_refusals_total{job=~".*kvpick.*",reason="rejected-no-endpoints"}[5m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ with $labels.pool }}Pool {{ . }}: {{ end }}Requests are refused because no endpoint of the pool is ready."
      - alert: KvpickCheckFailing
        expr: min by (namespace, job, pool, check) (kvpick_check_ok{job=~".*kvpick.*"}) < 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.pool }}Pool {{ . }}: {{ end }}The check {{ $labels.check }} fails. Run kvpick doctor for the cause and the remedy."
      - alert: KvpickFallingBack
        expr: >-
          sum by (namespace, job, pool) (rate(kvpick_fallbacks_total{job=~".*kvpick.*",reason!~"other-path|invalid-body"}[5m]))
          / sum by (namespace, job, pool) (rate(kvpick_requests_total{job=~".*kvpick.*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.pool }}Pool {{ . }}: {{ end }}Over 5% of requests are routed without their tokens. See kvpick_fallbacks_total for the reason."
      - alert: KvpickResponsesFailing
        expr: >-
          sum by (namespace, job, pool) (rate(kvpick_responses_total{job=~".*kvpick.*",outcome="failed"}[5m]))
          / sum by (namespace, job, pool) (rate(kvpick_responses_total{job=~".*kvpick.*"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.pool }}Pool {{ . }}: {{ end }}Engines fail over 5% of requests. kvpick top shows which."
      - alert: KvpickPoolSaturated
        expr: max by (namespace, job, pool) (kvpick_pool_saturation{job=~".*kvpick.*"}) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.pool }}Pool {{ . }}: {{ end }}The engines have more work than they can begin. Add model servers."
      - alert: KvpickSlowPicks
        expr: >-
          histogram_quantile(0.99, sum by (namespace, job, pool, stage, le) (rate(kvpick_pick_stage_seconds_bucket{job=~".*kvpick.*"}[5m])))
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.pool }}Pool {{ . }}: {{ end }}The {{ $labels.stage }} stage of a pick is slow. Add replicas, or see whether engines are tokenizing for us."
      - alert: KvpickRequestsWaiting
        expr: >-
          histogram_quantile(0.9, sum by (namespace, job, pool, instance, le) (rate(kvpick_pick_wait_seconds_bucket{job=~".*kvpick.*"}[5m])))
          > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.pool }}Pool {{ . }}: {{ end }}A tenth of requests wait over 250 ms for the replica {{ $labels.instance }}. Add workers or replicas."
      # An overloaded replica keeps the wait short by skipping work, so the wait alone would miss it.
      - alert: KvpickOverloaded
        expr: >-
          sum by (namespace, job, pool) (rate(kvpick_fallbacks_total{job=~".*kvpick.*",reason="overload"}[5m]))
          / sum by (namespace, job, pool) (rate(kvpick_requests_total{job=~".*kvpick.*"}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ with $labels.pool }}Pool {{ . }}: {{ end }}Over 1% of requests are routed by load alone because kvpick cannot keep up. Add workers or replicas."
      - alert: KvpickWorkerRestarted
        expr: sum by (namespace, job, instance) (increase(kvpick_worker_restarts_total{job=~".*kvpick.*"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker of {{ $labels.instance }} died, and its requests failed. See the log, and check the memory limit.
