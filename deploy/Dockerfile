# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t sensord:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t sensord:cuda .
#   docker build -f deploy/Dockerfile --target trainer -t sensord:trainer .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build-cpu
WORKDIR /src
COPY . .
RUN python3 -m venv /opt/sensord \
    && /opt/sensord/bin/pip install --no-cache-dir -c constraints.txt .

# CUDA and cuDNN are installed as wheels, in the versions that ONNX Runtime requires.
FROM build-cpu AS build-cuda
RUN /opt/sensord/bin/pip install --no-cache-dir -c constraints.txt ".[cuda]"

FROM build-cpu AS build-trainer
RUN /opt/sensord/bin/pip install --no-cache-dir -c constraints.txt ".[train]"

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/sensord sensord \
    && install -d -o sensord -g sensord -m 0750 /var/lib/sensord /var/lib/sensord-archive
# On this address, every route except the health checks requires http_token.
ENV PATH=/opt/sensord/bin:$PATH \
    SENSORD_STATE_DIR=/var/lib/sensord \
    SENSORD_REQUIRE_TIMEZONE=true \
    SENSORD_HTTP=0.0.0.0:8080
USER 10001:10001
VOLUME /var/lib/sensord
EXPOSE 8080
HEALTHCHECK --start-period=60s CMD ["python3", "-c", \
    "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=5)"]
ENTRYPOINT ["sensord"]
CMD ["run"]

# The host supplies the driver: run with `--gpus all`.
FROM runtime AS cuda
COPY --from=build-cuda /opt/sensord /opt/sensord
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SENSORD_DEVICE=cuda

FROM runtime AS trainer
COPY --from=build-trainer /opt/sensord /opt/sensord
ENV XDG_CACHE_HOME=/tmp/cache
HEALTHCHECK NONE
ENTRYPOINT ["trainer"]
CMD ["retrain"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/sensord /opt/sensord
