import pytest

from steadylm.metrics.spans import RequestTracer
from steadylm.metrics.stats import RequestRecord
from tests.support.observing import http_collector
from tests.support.settings import setup_errors

RECORD = RequestRecord("0000002a", "", "error", 1, 6, 0, 0, 0, 10.0, 10.5, None, 12.0, 1, 1, None)


def test_spans_go_over_http_and_heed_what_the_caller_says_of_sampling():
    with http_collector() as collector:
        spans = RequestTracer(collector.endpoint, "model")
        for traceparent in (f"00-{'a' * 32}-{'b' * 16}-00", "nonsense", f"00-{'c' * 32}-{'b' * 16}-01"):
            spans.add(RECORD, {"traceparent": traceparent})
        spans.close()
        sampled = collector.trace("c" * 32)
    seconds = {name: (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 for name, span in sampled.items()}
    assert seconds == {"llm_request": 2, "queue": 0.5, "prefill": 1.5}
    assert sampled["llm_request"].status.code == sampled["llm_request"].status.STATUS_CODE_ERROR
    assert [span.parent_span_id.hex() for span in collector.spans if span.name == "llm_request"] == ["", "b" * 16]


@pytest.mark.parametrize("endpoint", ["ftp://host", "http://", "host:port"])
def test_an_endpoint_that_is_no_url_is_refused(endpoint):
    (refusal,) = setup_errors(f"--otlp_traces_endpoint={endpoint}")
    assert "must be a grpc://, http:// or https:// URL" in refusal
