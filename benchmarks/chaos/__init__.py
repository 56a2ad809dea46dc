"""Chaos test: bank transfers on PostgreSQL while workers and the Temporal server are killed."""
