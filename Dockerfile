FROM python:3.15.0-slim-trixie AS build
RUN python -m venv /opt/venv
WORKDIR /source
COPY pyproject.toml README.md ./
COPY sagas sagas
RUN /opt/venv/bin/pip install --no-cache-dir ".[otlp,barrier]" --group examples

FROM python:3.15.0-slim-trixie
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
COPY activities activities
COPY workers workers
USER 10001:10001
CMD ["sagas", "worker", "workers.orders"]
