"""The log lines and the trace files of a named model say whose they are."""

import io
import json

from steadylm.metrics.findings import Finding
from steadylm.metrics.request_log import RequestLogger
from steadylm.metrics.stats import Recording
from steadylm.metrics.traces import MAX_FILES, save_timeline


def test_only_a_named_models_findings_have_its_name():
    def logged(model):
        logger = RequestLogger(stream := io.StringIO(), as_json=False, model=model)
        logger.findings([Finding("overload", "Full.", "Wait.", "")], 0)
        logger.close()
        return stream.getvalue().split()[1:3]

    assert [logged("chat"), logged("")] == [["finding", "model=chat"], ["finding", "rule=overload"]]


def test_a_models_trace_files_have_its_name_and_displace_no_other_models(tmp_path):
    others = [tmp_path / f"{prefix}fault-1-{number}.json" for prefix in ("", "other.") for number in range(MAX_FILES)]
    for path in others:
        path.touch()
    path = save_timeline(Recording([], [], [], "chat"), tmp_path)
    assert path.name.startswith("chat.fault-")
    assert json.loads(path.read_text())["traceEvents"][0]["args"] == {"name": "engine of chat"}
    assert set(tmp_path.iterdir()) == {path, *others}
