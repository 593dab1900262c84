"""Finds the passages nearest to a question's embedding. A real one would ask a vector database."""

from functools import cached_property
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

NUM_CANDIDATES = 4
PASSAGES = np.array(Path(__file__).with_name("passages.txt").read_bytes().splitlines(), dtype=object)


class TritonPythonModel:
    @cached_property
    def index(self):
        """Made on the first request, because a model cannot call another while Triton is loading it."""
        texts = pb_utils.Tensor("text_input", PASSAGES[:, None])
        request = pb_utils.InferenceRequest(model_name="embedder", inputs=[texts], requested_output_names=["embedding"])
        response = request.exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return pb_utils.get_output_tensor_by_name(response, "embedding").as_numpy().copy()

    def execute(self, requests):
        return [self.retrieve(request) for request in requests]

    def retrieve(self, request):
        (embedding,) = pb_utils.get_input_tensor_by_name(request, "embedding").as_numpy()
        nearest = np.argsort(-self.index @ embedding)[:NUM_CANDIDATES]
        return pb_utils.InferenceResponse([pb_utils.Tensor("passages", PASSAGES[None, nearest])])
