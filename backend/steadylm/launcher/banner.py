"""What the launcher prints once the server is ready."""

import json
import shlex
from collections.abc import Mapping

from steadylm.config.api_keys import ApiKeys
from steadylm.config.settings import Settings
from steadylm.launcher.gateway_process import GatewayProcess
from steadylm.launcher.model_files import task_of
from steadylm.launcher.ports import TritonPorts
from steadylm.serving.model_group import ModelGroup

_PROMPT = "The capital of France is"
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("completions", {"prompt": _PROMPT, "max_tokens": 32}),
    "embed": ("embeddings", {"input": "Paris is in France."}),
    "score": ("rerank", {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}),
}


def top_command(address: str, keys: ApiKeys) -> str:
    command = f"steadylm top --url http://{address}"
    if keys.admin_key:
        return f'{command} --admin-key "$ADMIN_KEY"'
    return f'{command} --api-key "$KEY"' if keys.names else command


def ready_banner(ports: TritonPorts, gateway: GatewayProcess, models: Mapping[ModelGroup, Settings]) -> str:
    examples = [line for group, settings in models.items() for line in _examples(ports, gateway, group, settings)]
    banner = f"""
steadylm is ready.
  OpenAI   http://{gateway.address}/v1
  HTTP     http://{ports.address(ports.http)}
  gRPC     {ports.address(ports.grpc)}
  Metrics  http://{ports.address(ports.metrics)}/metrics
  Status   {top_command(gateway.address, gateway.keys)}
"""
    return "\n".join([banner, "Try:", *examples, ""]) if examples else banner


def _examples(ports: TritonPorts, gateway: GatewayProcess, group: ModelGroup, settings: Settings) -> list[str]:
    key = ' -H "Authorization: Bearer $KEY"' if gateway.keys.names else ""
    route, body = _EXAMPLES[task_of(settings)]
    if group.name or group.has_siblings:
        body = {"model": settings.served_model_name, **body}
    commands = [(f"http://{gateway.address}/v1/{route}{key}", body)]
    if group.ensemble and not group.has_siblings:
        url = f"http://{ports.address(ports.http)}/v2/models/{group.ensemble}/generate_stream"
        commands.insert(0, (f"-N {url}", {"text_input": _PROMPT, "max_tokens": 32, "stream": True}))
    return [f"  curl {target} \\\n    -d {shlex.quote(json.dumps(data))}" for target, data in commands]
