#!/bin/sh
# Creates $TEMPORAL_NAMESPACE and the Saga and SagaStatus search attributes. It is idempotent.
set -eu

# The server opens its port before it is ready, and its namespace cache refreshes with a delay.
retry_command() {
    for _ in $(seq 60); do
        "$@" && return
        sleep 1
    done
    return 1
}

ensure_namespace() {
    temporal operator namespace describe --namespace "$TEMPORAL_NAMESPACE" >/dev/null 2>&1 ||
        # A saga's id is an idempotency key for as long as the namespace retains the saga.
        temporal operator namespace create --namespace "$TEMPORAL_NAMESPACE" --retention 720h
}

retry_command ensure_namespace
retry_command temporal operator search-attribute create --namespace "$TEMPORAL_NAMESPACE" \
    --name Saga --type Keyword --name SagaStatus --type Keyword
