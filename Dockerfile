# UNBUILT: no Docker engine has built or run this file. It follows the sources of Triton's server (build.py) and
# Python backend, and the tests run on the embedded Triton 2.51, not on this image's 2.71.
#
#   docker build -t steadylm .
#   docker run --rm --shm-size=1g --stop-timeout 45 -p 127.0.0.1:8000-8002:8000-8002 -p 127.0.0.1:9000:9000 \
#     -v steadylm-cache:/var/cache/steadylm steadylm [MODEL] [FLAGS]
#
# Triton's ports 8000 to 8002 have no key, so on a shared network add `--triton-host 127.0.0.1`.
# Triton passes tensors to Python through /dev/shm, and SIGTERM lets running requests finish for 30 s:
# Docker's defaults allow only 64 MB and 10 s.
ARG TRITON_RELEASE=26.07
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3

# The backend's stub is built for the image's Python 3.12, and takes its packages from the first python3 on PATH.
# An environment keeps pip away from Ubuntu's own packages (PEP 668). The image has virtualenv, but not python3-venv.
RUN python3 -m virtualenv /opt/steadylm
ENV PATH=/opt/steadylm/bin:${PATH}
# The image's PYTHONPATH names a folder with DALI and its dependencies, and ends in an empty entry, which is the working
# directory. Both would outrank the environment's packages, and pip would take DALI's copies for installed.
ENV PYTHONPATH=""

# A layer of its own, as it is large and seldom changes. TORCH_INDEX_URL can choose the much smaller CPU build.
ARG PIP_INDEX_URL
ARG TORCH_INDEX_URL
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch==2.13.0

# NumPy stays below 2, as in the image. The embedded Triton goes, so that only the image's newer one can serve.
# EXTRAS=ray is for deploy/kubernetes/ray-service.yaml. KubeRay's readiness probe calls wget, which the image has.
ARG EXTRAS
RUN --mount=target=/src \
    pip install --no-cache-dir torch==2.13.0 "numpy<2" "/src${EXTRAS:+[$EXTRAS]}" \
    && pip uninstall --yes nvidia-pytriton \
    && command -v wget

# A user's DALI model may share the repository. A .pth file keeps DALI importable, after the environment's packages.
RUN echo /opt/tritonserver/backends/dali/wheel/dali \
    > "$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/dali.pth"

# The image's triton-server user has no home, so downloaded models, compiled kernels and Ray's files go here.
ENV XDG_CACHE_HOME=/var/cache/steadylm HOME=/var/cache/steadylm
RUN test "$(id -u triton-server):$(id -g triton-server)" = 1000:1000 \
    && install -d -o 1000 -g 1000 "$XDG_CACHE_HOME"
# By number, which Kubernetes needs for runAsNonRoot.
USER 1000:1000

EXPOSE 8000 8001 8002 9000
# NVIDIA's entrypoint checks the GPU driver and then execs its arguments, so signals reach steadylm.
ENTRYPOINT ["/opt/nvidia/nvidia_entrypoint.sh", "steadylm", "serve", "--triton-host", "0.0.0.0", "--host", "0.0.0.0"]
CMD []
