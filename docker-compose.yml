# Temporal on PostgreSQL, the example worker, a trace viewer and alerts: see docs/how-to/deployment.md.
# No published service requires authentication, so every published port binds to loopback.

x-checks: &checks
  interval: 5s
  timeout: 3s
  retries: 30

x-postgres: &postgres
  image: postgres:16.16
  restart: unless-stopped
  healthcheck:
    <<: *checks
    # Check over TCP, because the image listens only on a Unix socket during initialization.
    test: [CMD, pg_isready, --host, 127.0.0.1]

x-temporal-job: &temporal-job
  image: temporalio/admin-tools:1.32.2
  restart: on-failure
  entrypoint: [/bin/sh]
  volumes:
    - ./deploy/temporal:/jobs:ro

services:
  temporal-db:
    <<: *postgres
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: ${TEMPORAL_DB_PASSWORD:-temporal}
    volumes:
      - temporal-db:/var/lib/postgresql/data

  temporal-schema:
    <<: *temporal-job
    command: [/jobs/schema.sh]
    environment:
      SQL_PASSWORD: ${TEMPORAL_DB_PASSWORD:-temporal}
    depends_on:
      temporal-db:
        condition: service_healthy

  temporal:
    image: temporalio/server:1.32.2
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: temporal-db
      POSTGRES_USER: temporal
      POSTGRES_PWD: ${TEMPORAL_DB_PASSWORD:-temporal}
      # Fixed at the first start. The default of 4 limits throughput; 512 suits a small cluster.
      NUM_HISTORY_SHARDS: ${TEMPORAL_HISTORY_SHARDS:-512}
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/config/dynamicconfig/sagas.yml
    volumes:
      - ./deploy/temporal/dynamic-config.yml:/etc/temporal/config/dynamicconfig/sagas.yml:ro
    ports:
      - 127.0.0.1:7233:7233
    healthcheck:
      <<: *checks
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
    depends_on:
      temporal-schema:
        condition: service_completed_successfully

  temporal-namespace:
    <<: *temporal-job
    command: [/jobs/namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NAMESPACE: default
    depends_on:
      temporal:
        condition: service_healthy

  temporal-ui:
    image: temporalio/ui:2.54.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - 127.0.0.1:8233:8080
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/healthz"]
    depends_on:
      temporal:
        condition: service_healthy

  shop-db:
    <<: *postgres
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${SHOP_DB_PASSWORD:-shop}
    volumes:
      - shop-db:/var/lib/postgresql/data

  # The worker has no `container_name` and no published port, so `--scale worker=3` works.
  worker:
    build: .
    restart: unless-stopped
    command: [sagas, worker, workers.orders]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_NAMESPACE: default
      DATABASE_URL: postgresql://shop:${SHOP_DB_PASSWORD:-shop}@shop-db:5432/shop
      SAGAS_HTTP: 0.0.0.0:9464
      SAGAS_LOG_FORMAT: json
      OTEL_SERVICE_NAME: orders
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces
      OTEL_EXPORTER_OTLP_PROTOCOL: http/protobuf
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    # Allows the worker to drain running steps and then flush telemetry.
    stop_grace_period: 45s
    healthcheck:
      <<: *checks
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9464/healthz")
    depends_on:
      temporal-namespace:
        condition: service_completed_successfully
      shop-db:
        condition: service_healthy

  jaeger:
    image: jaegertracing/jaeger:2.19.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:16686:16686
      - 127.0.0.1:4318:4318
    healthcheck:
      <<: *checks
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]

  prometheus:
    image: prom/prometheus:v3.15.0
    restart: unless-stopped
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    healthcheck:
      <<: *checks
      test: [CMD, promtool, check, ready]

volumes:
  temporal-db:
  shop-db:
  prometheus:
