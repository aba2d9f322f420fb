# Prometheus rules. The thresholds of the two latency alerts are guesses: set them to your own objectives.
groups:
  - name: baton
    rules:
      - alert: BatonNoDecodeWorker
        expr: max by (namespace, model_name) (baton_workers{role="decode", health="serving"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No router of {{ $labels.model_name }} has a decode worker, so no request can be served.
      - alert: BatonWorkerDown
        expr: max by (namespace, model_name, role) (baton_workers{health="down"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A router cannot use a {{ $labels.role }} worker of {{ $labels.model_name }}. `baton status` says why.
      - alert: BatonCallsFailing
        expr: |
          sum by (namespace, model_name) (rate(baton_calls_total{method="Generate", code=~"INTERNAL|UNAVAILABLE"}[5m]))
            / sum by (namespace, model_name) (rate(baton_calls_total{method="Generate"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model_name }} fail, and not by their own fault."
      - alert: BatonNonFiniteLogits
        expr: sum by (namespace, model_name, instance) (rate(baton_non_finite_logits_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model_name }} fail on NaN or infinite logits at {{ $labels.instance }}. If no other worker's do, suspect its hardware.
      - alert: BatonOverloaded
        expr: sum by (namespace, model_name) (rate(baton_refusals_total{reason="OVERLOADED"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model_name }} are refused for lack of room. Add decode workers.
      - alert: BatonSlowFirstToken
        expr: histogram_quantile(0.95, sum by (namespace, model_name, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty for {{ $labels.model_name }} waits {{ $value | humanizeDuration }} for its first token.
      - alert: BatonSlowTokens
        expr: histogram_quantile(0.99, sum by (namespace, model_name, le) (rate(vllm:inter_token_latency_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.model_name }} stall for {{ $value | humanizeDuration }} between tokens.
      - alert: BatonPreempting
        expr: sum by (namespace, model_name) (rate(vllm:num_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Decode workers of {{ $labels.model_name }} run out of KV cache, and compute sequences again.
      - alert: BatonTransfersBreaking
        expr: |
          sum by (namespace, model_name) (rate(baton_transfers_total{outcome="broken"}[5m]))
            / sum by (namespace, model_name) (rate(baton_transfers_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: KV transfers of {{ $labels.model_name }} break, so decode workers compute the prompts. Their logs say why.
      - alert: BatonFailingOver
        expr: sum by (namespace, model_name) (rate(baton_failovers_total[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Decode workers of {{ $labels.model_name }} keep going away in the middle of requests.
