"""Logs, spans and metrics, derived from engine events and from step attempts."""
