# For `promtool test rules`. Server a is healthy in each case, and server b is not.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 15s

tests:
  - interval: 15s
    input_series:
      - {series: 'up{job="steadylm", instance="a"}', values: 1 1 0 1+0x40}
      - {series: 'up{job="steadylm", instance="b"}', values: 1 1 0+0x40}
      - {series: 'up{job="other", instance="c"}', values: 0+0x40}
    alert_rule_test:
      - {eval_time: 1m, alertname: SteadylmDown, exp_alerts: []}
      - eval_time: 2m
        alertname: SteadylmDown
        exp_alerts:
          - exp_labels: {severity: critical, job: steadylm, instance: b}
            exp_annotations: {summary: b does not answer on its metrics port.}

  - interval: 15s
    input_series:
      - {series: 'up{job="steadylm", instance="a"}', values: 1+0x40}
      - {series: 'steadylm_ready{job="steadylm", instance="a"}', values: 1 0 0 0 1+0x40}
      - {series: 'steadylm_heartbeat_seconds{job="steadylm", instance="a"}', values: 0+15x40}
      - {series: 'steadylm_ready{job="steadylm", instance="stalled"}', values: 0+0x40}
      - {series: 'steadylm_heartbeat_seconds{job="steadylm", instance="stalled"}', values: 0+15x40}
      - {series: 'steadylm_ready{job="steadylm", instance="dead"}', values: 1+0x40}
      - {series: 'steadylm_heartbeat_seconds{job="steadylm", instance="dead"}', values: 0 15 30+0x40}
      - {series: 'up{job="steadylm", instance="unloaded"}', values: 1+0x40}
    alert_rule_test:
      - {eval_time: 2m, alertname: SteadylmNotReady, exp_alerts: []}
      - eval_time: 6m
        alertname: SteadylmNotReady
        exp_alerts:
          - exp_labels: {severity: critical, job: steadylm, instance: stalled}
            exp_annotations: {summary: "Triton answers on stalled, but steadylm is serving nothing. Read the log."}
          - exp_labels: {severity: critical, job: steadylm, instance: dead}
            exp_annotations: {summary: "Triton answers on dead, but steadylm is serving nothing. Read the log."}
          - exp_labels: {severity: critical, job: steadylm, instance: unloaded}
            exp_annotations: {summary: "Triton answers on unloaded, but steadylm is serving nothing. Read the log."}

  - interval: 1m
    input_series:
      - {series: 'steadylm_engine_restarts_total{job="steadylm", instance="a"}', values: 3+0x30}
      - {series: 'steadylm_engine_restarts_total{job="steadylm", instance="b"}', values: 0 0 1+0x30}
    alert_rule_test:
      - eval_time: 3m
        alertname: SteadylmEngineRestarted
        exp_alerts:
          - exp_labels: {severity: warning, job: steadylm, instance: b}
            exp_annotations: {summary: "The engine on b was replaced. The log gives the cause, and where its trace is."}
      - {eval_time: 15m, alertname: SteadylmEngineRestarted, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'steadylm_requests_ended_total{job="steadylm", instance="a", outcome="stop"}', values: 0+50x30}
      - {series: 'steadylm_requests_ended_total{job="steadylm", instance="a", outcome="cancelled"}', values: 0+49x30}
      - {series: 'steadylm_requests_ended_total{job="steadylm", instance="a", outcome="error"}', values: 0+1x30}
      - {series: 'steadylm_requests_ended_total{job="steadylm", instance="idle", outcome="error"}', values: 9+0x30}
      - {series: 'steadylm_requests_ended_total{job="steadylm", instance="b", outcome="stop"}', values: 0+90x30}
      - {series: 'steadylm_requests_ended_total{job="steadylm", instance="b", outcome="error"}', values: 0+4x30}
      - {series: 'steadylm_requests_ended_total{job="steadylm", instance="b", outcome="timeout"}', values: 0+6x30}
    alert_rule_test:
      - eval_time: 12m
        alertname: SteadylmRequestsFail
        exp_alerts:
          - exp_labels: {severity: critical, job: steadylm, instance: b}
            exp_annotations: {summary: 10% of the requests on b fail or time out.}

  - interval: 1m
    input_series:
      - {series: 'steadylm_requests_accepted_total{job="steadylm", instance="a"}', values: 0+50x30}
      - {series: 'steadylm_requests_refused_total{job="steadylm", instance="a", reason="invalid_input"}', values: 0+49x30}
      - {series: 'steadylm_requests_refused_total{job="steadylm", instance="a", reason="overloaded"}', values: 0+1x30}
      - {series: 'steadylm_requests_accepted_total{job="steadylm", instance="idle"}', values: 5+0x30}
      - {series: 'steadylm_requests_refused_total{job="steadylm", instance="idle", reason="overloaded"}', values: 9+0x30}
      - {series: 'steadylm_requests_accepted_total{job="steadylm", instance="b"}', values: 0+80x30}
      - {series: 'steadylm_requests_refused_total{job="steadylm", instance="b", reason="overloaded"}', values: 0+15x30}
      - {series: 'steadylm_requests_refused_total{job="steadylm", instance="b", reason="too_many_connections"}', values: 0+5x30}
    alert_rule_test:
      - {eval_time: 3m, alertname: SteadylmRequestsRefused, exp_alerts: []}
      - eval_time: 12m
        alertname: SteadylmRequestsRefused
        exp_alerts:
          - exp_labels: {severity: critical, job: steadylm, instance: b}
            exp_annotations: {summary: b is too busy or unable to accept 20% of its requests.}

  - interval: 1m
    input_series:
      - {series: 'steadylm_time_to_first_token_seconds_bucket{job="steadylm", instance="a", le="1"}', values: 0+5x30}
      - {series: 'steadylm_time_to_first_token_seconds_bucket{job="steadylm", instance="a", le="10"}', values: 0+98x30}
      - {series: 'steadylm_time_to_first_token_seconds_count{job="steadylm", instance="a"}', values: 0+100x30}
      - {series: 'steadylm_time_to_first_token_seconds_bucket{job="steadylm", instance="b", le="10.0"}', values: 0+75x30}
      - {series: 'steadylm_time_to_first_token_seconds_count{job="steadylm", instance="b"}', values: 0+100x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: SteadylmFirstTokensSlow
        exp_alerts:
          - exp_labels: {severity: warning, job: steadylm, instance: b}
            exp_annotations: {summary: 25% of first tokens on b take over 10 s.}

  - interval: 1m
    input_series:
      - {series: 'steadylm_finding{job="steadylm", instance="a", rule="preemption"}', values: 0 1+0x5 0+0x30}
      - {series: 'steadylm_finding{job="steadylm", instance="b", rule="preemption"}', values: 0 1+0x30}
    alert_rule_test:
      - eval_time: 12m
        alertname: SteadylmFinding
        exp_alerts:
          - exp_labels: {severity: warning, job: steadylm, instance: b, rule: preemption}
            exp_annotations: {summary: b has the finding preemption. steadylm top gives its evidence and remedy.}
