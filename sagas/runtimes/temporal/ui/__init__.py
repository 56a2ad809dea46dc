"""The summaries and details that the Temporal UI displays."""
