#!/bin/sh
# Creates Temporal's two databases, or migrates them to the current schema version.
set -eu

run_sql_tool() {
    temporal-sql-tool --plugin postgres12 --ep temporal-db -p 5432 -u temporal "$@"
}

migrate_database() {
    run_sql_tool --db "$1" create
    run_sql_tool --db "$1" setup-schema -v 0.0
    run_sql_tool --db "$1" update-schema -d "/etc/temporal/schema/postgresql/v12/$2/versioned"
}

migrate_database temporal temporal
migrate_database temporal_visibility visibility
