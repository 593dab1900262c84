"""Lists what programs can depend on, as sorted lines of text. The same code reads any release."""

import dataclasses
import os
import re
import subprocess
import sys
import typing
import urllib.request
from pathlib import Path

from google.protobuf import text_format
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

import steadylm.cli.main
import steadylm_client
from tests.support.openai import call_gateway, send_without_reading


def commands_and_flags():
    lines = set()
    for name, command in steadylm.cli.main.commands.commands.items():
        lines.add(name)
        for parameter in command.params:
            flags = [flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-")]
            lines.update(f"{name}: {flag}" for flag in flags)
            if parameter.envvar:
                lines.add(f"{name}: ${parameter.envvar}")
    return sorted(lines)


def setting_names():
    """Every name that is used, ignored or refused. The page is generated from the tables that the server reads."""
    page = (Path(steadylm.__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (.*?) \|", page, re.MULTILINE)
    return sorted({name for cell in first_cells for name in re.findall(r"`(.*?)`", re.sub(r" \(.*?\)", "", cell))})


def setting_values(check_output):
    """The settings that `steadylm check` printed, each with its value."""
    rows = re.findall(r"^(\w+) {2,}(\S.*?) {2,}(?:default|file .*)$", check_output, re.MULTILINE)
    return sorted(f"{name} = {value}" for name, value in rows)


def tensors(repository):
    lines = []
    for path in Path(repository).glob("*/config.pbtxt"):
        config = text_format.Parse(path.read_text(encoding="utf-8"), ModelConfig())
        for kind, declared in (("input", config.input), ("output", config.output)):
            lines += [f"{path.parent.name} {kind} {t.name} {DataType.Name(t.data_type)} {t.dims}" for t in declared]
    return sorted(lines)


def routes_and_fields(server):
    document = call_gateway(server, "/openapi.json").json()
    lines = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            schema = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            if "$ref" in schema:
                schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
            route = f"{method.upper()} {path}"
            lines += [route, *(f"{route}: {field}" for field in schema.get("properties", ()))]
    return sorted(lines)


def metrics(server):
    """steadylm's own series with their label values, which include the findings' names."""
    with urllib.request.urlopen(f"http://{server.metrics_address}/metrics", timeout=10) as response:
        families = text_string_to_metric_families(response.read().decode())
    return sorted(
        {
            " ".join([sample.name, *(f"{key}={value}" for key, value in sorted(sample.labels.items()))])
            for family in families
            if family.name.startswith(("steadylm_", "nv_trt_llm_", "nv_llm_"))
            for sample in family.samples
        }
    )


def report_fields(server, path):
    """The keys of a JSON report, with nested ones joined by dots."""

    def keys(value, prefix):
        if isinstance(value, list):
            return {key for item in value for key in keys(item, prefix)}
        if isinstance(value, dict):
            return {key for name, item in value.items() for key in {prefix + name, *keys(item, f"{prefix}{name}.")}}
        return set()

    return sorted(keys(call_gateway(server, path).json(), ""))


def client_names():
    lines = [f"Options.{name}" for name in typing.get_type_hints(steadylm_client.Options)]
    for name in steadylm_client.__all__:
        value = getattr(steadylm_client, name)
        lines.append(name)
        if dataclasses.is_dataclass(value):
            lines += [f"{name}.{field.name}" for field in dataclasses.fields(value)]
        if isinstance(value, type) and not issubclass(value, dict):
            lines += [f"{name}.{member}" for member in dir(value) if not member.startswith("_")]
    return sorted(set(lines))


def start_long_request(server):
    """Opens a stream and waits for its first token, so that the status lists a request. Close the result."""
    connection = send_without_reading(
        server, "/v1/completions", {"prompt": "Hi", "max_tokens": 1500, "ignore_eos": True, "stream": True}
    )
    connection.recv(1)
    return connection


def server_interfaces(server):
    """What only a running server shows. The server must have answered a request."""
    with start_long_request(server):
        status = report_fields(server, "/status")
    return {
        "routes": routes_and_fields(server),
        "metrics": metrics(server),
        "status": status,
        "iteration stats": report_fields(server, "/metrics"),
        "perf metrics": report_fields(server, "/perf_metrics"),
    }


def run_steadylm(*arguments):
    command = [sys.executable, "-m", "steadylm", *map(str, arguments)]
    return subprocess.run(
        command, check=True, capture_output=True, text=True, env=os.environ | {"COLUMNS": "300"}
    ).stdout


def static_interfaces(scratch, settings_file):
    run_steadylm("init", scratch / "repository", "--trtllm-names")
    return {
        "commands": commands_and_flags(),
        "setting names": setting_names(),
        "default settings": setting_values(run_steadylm("check")),
        "stored settings": setting_values(run_steadylm("check", "--config", settings_file)),
        "tensors": tensors(scratch / "repository"),
        "client": client_names(),
    }
