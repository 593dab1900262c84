"""The manifests, against Kubernetes' schemas and against the server that they start. No cluster has run them."""

import importlib
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from steadylm.cli.options import resolve_options
from steadylm.cli.serve import serve
from steadylm.launcher.triton_process import EXIT_TIMEOUT_S
from steadylm.system.errors import SetupError
from tests.support.openai import call_gateway

ROOT = Path(__file__).parents[2]
FILES = sorted((ROOT / "deploy/kubernetes").iterdir())
VERSION = "1.33"


def manifests(name):
    return {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text())}


SERVER, RAY = manifests("server.yaml"), manifests("ray-service.yaml")
CLUSTER = RAY["RayService"]["spec"]["rayClusterConfig"]
POD = SERVER["Deployment"]["spec"]["template"]
RAY_PODS = [group["template"] for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])]


def validate(manifest):
    kubernetes_validate.validate(manifest, VERSION, strict=True)


def test_they_fit_kubernetes_schemas():
    pods = [{"apiVersion": "v1", "kind": "Pod"} | template for template in RAY_PODS]
    for manifest in (*SERVER.values(), RAY["NetworkPolicy"], *pods):
        validate(manifest)
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(pods[0] | {"spec": pods[0]["spec"] | {"terminationGracePeriod": 1}})


def test_they_are_marked_as_not_run():
    assert all(file.read_text().startswith("# NOT RUN ON A CLUSTER") for file in FILES)


def test_pods_run_as_the_images_user():
    (user,) = re.findall(r"^USER (\S+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for pod in (POD, *RAY_PODS):
        context = pod["spec"]["securityContext"]
        assert (context["runAsNonRoot"], f"{context['runAsUser']}:{context['runAsGroup']}") == (True, user)


def test_the_grace_period_covers_the_drain():
    (container,) = POD["spec"]["containers"]
    settings = resolve_options(serve.make_context("serve", list(container["args"])).params).settings
    _, sleep_s = container["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["spec"]["terminationGracePeriodSeconds"] > int(sleep_s) + settings.drain_timeout_s + 3 * EXIT_TIMEOUT_S


def test_a_server_has_the_routes_and_metrics_that_they_go_by(tiny_server):
    (container,) = POD["spec"]["containers"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert call_gateway(tiny_server, container[probe]["httpGet"]["path"]).status == 200
    series = call_gateway(tiny_server, "/prometheus/metrics").text
    for metric in (each["pods"]["metric"] for each in SERVER["HorizontalPodAutoscaler"]["spec"]["metrics"]):
        labels = "".join(
            f'.*{key}="{value}"' for key, value in metric.get("selector", {}).get("matchLabels", {}).items()
        )
        assert re.search(rf"^{metric['name']}\{{{labels}", series, re.MULTILINE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_ray_serve_takes_the_services_config_and_a_replica_fits_a_worker():
    from ray.serve.schema import ServeDeploySchema  # it takes a second or two

    config = ServeDeploySchema.model_validate(yaml.safe_load(RAY["RayService"]["spec"]["serveConfigV2"]))
    (application,) = config.applications
    module, function = application.import_path.split(":")
    assert getattr(importlib.import_module(module), function)(application.args)
    (workers,) = CLUSTER["workerGroupSpecs"]
    assert int(workers["rayStartParams"]["num-cpus"]) == application.args["settings"]["threads"]
    assert workers["maxReplicas"] == application.args["max_replicas"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_applications_settings_mean_what_they_do_in_a_file(monkeypatch):
    from steadylm.cli import ray_application

    built = []
    monkeypatch.setattr(ray_application, "build_replicas_application", lambda settings, scale: built.append(settings))
    written = "lora: {sql: /adapters/sql}\ncuda_graph_config: null\nkv_cache_config: {dtype: fp8}\ntp_size: 2"
    ray_application.build({"settings": yaml.safe_load(written)})
    (settings,) = built
    assert (settings.lora, settings.use_cuda_graph) == ("sql=/adapters/sql", False)
    assert (settings.kv_cache_dtype, settings.tp_size) == ("fp8", 2)
    for args, message in (({"settings": "model"}, "must be of the form"), ({"gateways": 0}, "gateways must be")):
        with pytest.raises(SetupError, match=message):
            ray_application.build(args)
