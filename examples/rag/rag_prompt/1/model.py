"""Writes the chat for the generation model, from the question and the best passages."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils

NUM_SOURCES = 2
MAX_TOKENS = 40


class TritonPythonModel:
    def execute(self, requests):
        return [self.write_prompt(request) for request in requests]

    def write_prompt(self, request):
        row = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
        sources = row["passages"][np.argsort(-row["scores"])[:NUM_SOURCES]]
        context, question = b"\n".join(sources).decode(), row["question"][0].decode()
        messages = json.dumps([{"role": "user", "content": f"{context}\n\nAnswer from the text above. {question}"}])
        outputs = {
            "messages": np.array([[messages.encode()]], dtype=object),
            "max_tokens": np.array([[MAX_TOKENS]], dtype=np.int32),
            "sources": sources[None],
        }
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in outputs.items()])
