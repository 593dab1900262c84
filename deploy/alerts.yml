groups:
  - name: steadylm
    rules:
      - alert: SteadylmDown
        expr: up{job="steadylm"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer on its metrics port."

      # Triton goes on serving a dead model's last values, so a stopped heartbeat counts too. So does a model that
      # never loads, and has no metrics.
      - alert: SteadylmNotReady
        expr: |
          max by (job, instance) (steadylm_ready) == 0
          or max by (job, instance) (changes(steadylm_heartbeat_seconds[1m])) == 0
          or max by (job, instance) (up{job="steadylm"}) == 1 unless on (job, instance) steadylm_ready
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Triton answers on {{ $labels.instance }}, but steadylm is serving nothing. Read the log."

      - alert: SteadylmEngineRestarted
        expr: sum by (job, instance) (increase(steadylm_engine_restarts_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine on {{ $labels.instance }} was replaced. The log gives the cause, and where its trace is."

      - alert: SteadylmRequestsFail
        expr: |
          sum by (job, instance) (rate(steadylm_requests_ended_total{outcome=~"error|timeout"}[5m]))
          / sum by (job, instance) (rate(steadylm_requests_ended_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests on {{ $labels.instance }} fail or time out."

      # Only the refusals that are the server's doing. A client's invalid requests wake nobody.
      - alert: SteadylmRequestsRefused
        expr: |
          sum by (job, instance) (rate(steadylm_requests_refused_total{reason=~"overloaded|too_many_connections|unavailable|internal"}[5m]))
          / (sum by (job, instance) (rate(steadylm_requests_refused_total[5m]))
             + sum by (job, instance) (rate(steadylm_requests_accepted_total[5m]))) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is too busy or unable to accept {{ $value | humanizePercentage }} of its requests."

      - alert: SteadylmFirstTokensSlow
        expr: |
          1 - sum by (job, instance) (rate(steadylm_time_to_first_token_seconds_bucket{le=~"10(\\.0)?"}[5m]))
          / sum by (job, instance) (rate(steadylm_time_to_first_token_seconds_count[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of first tokens on {{ $labels.instance }} take over 10 s."

      - alert: SteadylmFinding
        expr: max by (job, instance, rule) (steadylm_finding) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has the finding {{ $labels.rule }}. steadylm top gives its evidence and remedy."
