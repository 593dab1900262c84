"""Runs in LlamaIndex's own environment: `llamaindex_connector.py HOST:PORT`, with calls as JSON on standard input."""

import importlib
import json
import sys
from typing import Any


def answer(address: str, model: str, prompt: str, options: dict[str, Any]) -> dict[str, Any]:
    connector = importlib.import_module("llama_index.llms.nvidia_triton")  # by name, as mypy's environment lacks it
    llm = connector.NvidiaTriton(server_url=address, model_name=model, **options)
    try:
        return {"text": llm.complete(prompt).text, "deltas": [part.delta for part in llm.stream_complete(prompt)]}
    except Exception as error:
        return {"error": str(error)}


if __name__ == "__main__":
    json.dump([answer(sys.argv[1], **call) for call in json.load(sys.stdin)], sys.stdout)
