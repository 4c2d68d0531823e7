# Values for prometheus-adapter's Helm chart. They give kvpick's autoscaler the mean time that a request waits in each
# pod. One rule serves every release. Install kvpick with serviceMonitor.create=true, which supplies the two labels.
rules:
  custom:
    - seriesQuery: kvpick_pick_wait_seconds_count{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {matches: ^.*$, as: kvpick_mean_pick_wait_seconds}
      # Counting at least one request a second keeps an idle pod from giving 0/0.
      metricsQuery: >-
        sum by (<<.GroupBy>>) (rate(kvpick_pick_wait_seconds_sum{<<.LabelMatchers>>}[2m]))
        / clamp_min(sum by (<<.GroupBy>>) (rate(kvpick_pick_wait_seconds_count{<<.LabelMatchers>>}[2m])), 1)
