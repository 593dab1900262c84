"""`Responder` in a real Triton, inside a model that is written to provoke a race."""

import numpy as np
import tritonclient.grpc as grpc

from tests.support.server import running_tritonserver

CONFIG = """
backend: "python"
input { name: "number", data_type: TYPE_INT32, dims: [1] }
output { name: "number", data_type: TYPE_INT32, dims: [1] }
instance_group { kind: KIND_CPU }
"""
MODEL = """
import threading
import time

from steadylm.serving.base_model import Responder


def poll(responder):
    for _ in range(100):
        responder.is_cancelled()
        time.sleep(0.001)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            responder, number = Responder(request, print), request.inputs()[0].as_numpy().copy()
            threading.Thread(target=poll, args=(responder,), daemon=True).start()
            threading.Timer(0.005, responder.send, ({"number": number},)).start()
"""


def test_polling_for_a_cancel_during_and_after_the_final_response_leaves_triton_up(tmp_path):
    (tmp_path / "echo/1").mkdir(parents=True)
    (tmp_path / "echo/config.pbtxt").write_text(CONFIG)
    (tmp_path / "echo/1/model.py").write_text(MODEL)
    overwrite_freed_memory = {"GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0"}
    with (
        running_tritonserver(f"--model-repository={tmp_path}", environment=overwrite_freed_memory) as server,
        grpc.InferenceServerClient(server.grpc) as client,
    ):
        for number in range(50):
            tensor = grpc.InferInput("number", [1], "INT32").set_data_from_numpy(np.array([number], np.int32))
            assert client.infer("echo", [tensor], client_timeout=30).as_numpy("number").tolist() == [number]
