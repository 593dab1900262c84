"""Observability for `llm`: Prometheus metrics, the status, findings, the request log and traces.

`MetricsCollector` (collector.py) receives the events, and `StatusReporter` (status.py) answers queries. Nothing here
affects an answer.
"""
