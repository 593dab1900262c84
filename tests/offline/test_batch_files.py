"""The batch's input and output files, without a server."""

import contextlib
import gzip
import json
import os

import pytest

from steadylm.offline.batch_input import BadLine, BatchInput, BatchRequest
from steadylm.offline.batch_output import BatchOutput, JobDigests, Outcome
from steadylm.system.errors import SetupError

JOB = JobDigests("a" * 12, "b" * 12, "c" * 12)
MAX_BODY_BYTES = 1000


def line(custom_id="a", **changes):
    fields = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": {"prompt": "café\u2028你"}}
    return json.dumps(fields | changes, ensure_ascii=False)


CLEAN = f"{line('a')}\n{line('b')}\n"


def read(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    with contextlib.closing(BatchInput(path, MAX_BODY_BYTES)) as source:
        requests = list(source.requests())
        assert source.num_lines == len(requests)
        return source.digest, requests


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" + CLEAN.replace("\n", " \t\n\n  "),
        f"\ufeff{line('a')}\n\ufeff{line('b')}\n\x1a",
    ],
    ids=["bom", "utf16", "utf16-no-bom", "powershell", "cr", "no-final-newline", "blank-lines", "joined"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    def summary(digest, requests):
        return digest, [(each.custom_id, each.url, each.body) for each in requests]

    assert summary(*read(tmp_path / "saved", data)) == summary(*read(tmp_path / "clean", CLEAN))


BAD_LINES = {
    "not valid JSON": line("x")[:-5],
    "not a JSON object": f"[{line('x')}]",
    "nested too deeply": "[" * 50_000,
    "neither UTF-8 nor UTF-16": '{"custom_id": "café"}'.encode("cp1252"),
    "custom_id is required": line(None),
    "custom_id must be a string": line(7),
    "already that of line 1": line("a"),
    "method must be POST": line("x", method="GET"),
    "url must be one of": line("x", url="/status"),
    "body is required": line("x", body=None),
    "body must be an object": line("x", body="{}"),
    "did you mean body": line("x", bodi={}),
    "stream must be false": line("x", body={"stream": True}),
    "over the limit of 1000 bytes": line("x", body={"prompt": "x" * 1000}),
    "over the limit": "x" * 500_000,
}


@pytest.mark.parametrize("problem", BAD_LINES)
def test_a_bad_line_is_reported_with_its_number_and_the_next_is_read(tmp_path, problem):
    text = BAD_LINES[problem]
    data = b"\n".join([line("a").encode(), b"", text.encode() if isinstance(text, str) else text, line("b").encode()])
    _, (first, bad, last) = read(tmp_path / "in", data)
    assert [type(each) for each in (first, bad, last)] == [BatchRequest, BadLine, BatchRequest]
    assert (bad.line_number, last.line_number) == (3, 4)
    assert problem in bad.message


def test_a_missing_seed_comes_from_the_custom_id(tmp_path):
    def seeds(*lines):
        return [json.loads(each.body).get("seed") for each in read(tmp_path / "in", "\n".join(lines))[1]]

    a, b, given, embedding = seeds(line("a"), line("b"), line("c", body={"seed": 0}), line("d", url="/v1/embeddings"))
    assert (given, embedding) == (0, None)
    assert a != b
    assert seeds(line("b"), line("a", body={"seed": None})) == [b, a]


@pytest.mark.parametrize(("data", "problem"), [(b" \n", "is empty"), (gzip.compress(b"{}", mtime=0), "is compressed")])
def test_a_file_without_lines_is_refused(tmp_path, data, problem):
    with pytest.raises(SetupError, match=problem):
        read(tmp_path / "in", data)


def test_an_input_that_is_written_to_stops_the_job(tmp_path):
    (path := tmp_path / "in").write_text(CLEAN)
    with contextlib.closing(BatchInput(path, MAX_BODY_BYTES)) as source:
        requests = source.requests()
        next(requests)
        path.write_text(CLEAN + line("c"))
        with pytest.raises(SetupError, match="was written to"):
            next(requests)


OUTCOMES = [
    Outcome("a", 200, '{"text":"é\u2028\x85"}'.encode()),
    Outcome(None, error={"code": "invalid_json_line", "message": "Line 2: bad"}),
    Outcome("c", 200, b"{}"),
]


def finish(path, job=JOB):
    with contextlib.closing(BatchOutput(path)) as output:
        output.check_input(job.input)
        output.resume(job)
        for outcome in OUTCOMES[output.num_lines :]:
            output.append(outcome)
        assert (output.num_lines, output.num_errors, output.first_error) == (3, 1, "Line 2: bad")
    return path.read_bytes()


def test_an_output_that_is_cut_at_any_byte_resumes_to_the_same_file(tmp_path):
    whole = finish(path := tmp_path / "out")
    assert json.loads(whole.decode().splitlines()[0])["response"]["body"] == {"text": "é\u2028\x85"}
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        assert finish(path) == whole
    for size in (5, 100, whole.index(b"\n") + 1):  # as a power failure can leave it
        path.write_bytes(whole[:size] + bytes(4096))
        assert finish(path) == whole


@pytest.mark.parametrize(
    ("field", "problem"), [("input", "another input"), ("settings", "the settings"), ("model", "another model")]
)
def test_another_jobs_output_is_refused_and_kept(tmp_path, field, problem):
    unfinished = finish(path := tmp_path / "out")[:-5]
    path.write_bytes(unfinished)
    with pytest.raises(SetupError, match=problem):
        finish(path, JOB._replace(**{field: "d" * 12}))
    assert path.read_bytes() == unfinished


def test_the_output_of_a_version_without_fingerprints_is_refused_and_kept_with_a_way_to_go_on(tmp_path):
    earlier = finish(path := tmp_path / "out").replace("_".join(JOB).encode(), "".join(JOB).encode())[:-5]
    path.write_bytes(earlier)
    with pytest.raises(SetupError, match=r"an earlier version of steadylm.* first 2 requests"):
        finish(path)
    with pytest.raises(SetupError, match="another input"):
        finish(path, JOB._replace(input="d" * 12))
    assert path.read_bytes() == earlier


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda lines: [b"my notes"], "not the output of a steadylm batch"),
        (lambda lines: [b"\n"], "not the output of a steadylm batch"),
        (lambda lines: [bytes(100)], "not the output of a steadylm batch"),
        (lambda lines: [b'{"id":"batch_req_123","custom_id":"a"}\n'], "not the output of a steadylm batch"),
        (lambda lines: lines[1:], "Line 1 of"),
        (lambda lines: [lines[0], lines[2]], "Line 2 of"),
        (lambda lines: [lines[0], lines[1][:-9] + b"\n", lines[2]], "Line 2 of"),
        (lambda lines: [lines[0], b"my notes"], "Line 2 of"),
    ],
)
def test_a_file_that_the_job_did_not_write_is_refused_and_kept(tmp_path, edit, problem):
    edited = b"".join(edit(finish(path := tmp_path / "out").splitlines(keepends=True)))
    path.write_bytes(edited)
    with pytest.raises(SetupError, match=problem):
        finish(path)
    assert path.read_bytes() == edited


def test_only_one_run_at_a_time_has_the_output(tmp_path):
    with contextlib.closing(BatchOutput(tmp_path / "out")), pytest.raises(SetupError, match="Another steadylm batch"):
        BatchOutput(tmp_path / "out")
    finish(tmp_path / "out")


def test_an_output_that_could_not_be_resumed_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SetupError, match="not a regular file"):
        BatchOutput(tmp_path / "pipe")
    with pytest.raises(SetupError, match="cannot be written"):
        BatchOutput(tmp_path / "absent" / "out")
