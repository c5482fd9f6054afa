groups:
  - name: forebay
    rules:
      - alert: ForebayGatewayDown
        expr: up{job="forebay"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}. It is down, or the key is wrong."

      - alert: ForebayNoScheduler
        expr: sum by (instance, model) (forebay_scheduler_up - forebay_scheduler_draining) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a model with no scheduler that takes work. Its /ready says why."

      - alert: ForebaySchedulerDown
        expr: min by (scheduler) (forebay_scheduler_up) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The scheduler at {{ $labels.scheduler }} is not connected, or is left out. Read its log and the gateway's."

      - alert: ForebayOverloaded
        expr: >
          sum(rate(forebay_refusals_total{cause="overloaded"}[5m]))
          / sum(rate(forebay_requests_total{route!="/metrics"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests find the queue full. Add a scheduler."

      - alert: ForebayCacheOutgrown
        expr: max by (scheduler) (avg_over_time(forebay_scheduler_cache_waiting_requests[10m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Conversations take turns in the cache of {{ $labels.scheduler }}: the team has outgrown its GPUs. Add a scheduler or a host-memory tier."

      - alert: ForebayBrokenStreams
        expr: >
          sum(rate(forebay_stream_errors_total[5m]))
          / sum(rate(forebay_context_tokens_count[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of streams end in an error. Look for dying schedulers, or unfinished calls."

      # A series appears with its first failure, which `increase` alone would miss.
      - alert: ForebayInternalErrors
        expr: >
          increase(forebay_refusals_total{cause="server_error"}[15m]) > 0
          or forebay_refusals_total{cause="server_error"} unless forebay_refusals_total offset 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answered with a 500. Its log has the traceback; please report it."

      - alert: ForebayShadowMismatch
        expr: sum by (instance, kind) (forebay_shadow_checks_total{result="mismatch"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "The fast path for {{ $labels.kind }} gave wrong ids. Read the log; please report it."

      - alert: ForebaySlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(forebay_time_to_first_token_seconds_bucket[5m]))) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits over 30 s for its first token. Look at queues and cache hits."

      - alert: ForebayLoopLag
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(forebay_loop_lag_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} delays its streams. Give it more cores, and raise --workers."

      - alert: ForebayMalformedToolCalls
        expr: >
          sum(rate(forebay_malformed_tool_calls_total[30m]))
          / sum(rate(forebay_context_tokens_count[30m])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The model often damages its tool calls. Check --dialect and the sampling settings."
