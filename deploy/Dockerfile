# A site's worker. From the repository's root: docker build -f deploy/Dockerfile -t fedexec:0.3.0 .
FROM python:3.13-slim-trixie AS build
WORKDIR /source
COPY README.md pyproject.toml setup.py requirements/current.txt ./
COPY bundling bundling
COPY fedexec fedexec
RUN python -m venv /opt/fedexec \
    && /opt/fedexec/bin/pip install --no-cache-dir --constraint current.txt ".[excel,imaging,readstat,sql]"

FROM python:3.13-slim-trixie
COPY --from=build /opt/fedexec /opt/fedexec
# The worker can write only to /state. Mount /data and /certs read-only.
RUN useradd --uid 10001 --no-create-home --home-dir /tmp --shell /usr/sbin/nologin fedexec \
    && mkdir /data /certs /state \
    && chown fedexec /state
USER 10001
ENV PATH=/opt/fedexec/bin:$PATH \
    FEDEXEC_DATA=/data \
    FEDEXEC_CERTS=/certs \
    FEDEXEC_STATE_DIR=/state/clients \
    FEDEXEC_AUDIT_LOG=/state/audit.jsonl \
    FEDEXEC_METRICS_PORT=9470
VOLUME /state
EXPOSE 8470
# The gRPC port admits only coordinators, and is not there with --join.
HEALTHCHECK --start-period=2m --timeout=10s CMD ["python", "-c", "import http.client; c = http.client.HTTPConnection('127.0.0.1', 9470); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["fedexec"]
CMD ["worker", "--host", "0.0.0.0"]
