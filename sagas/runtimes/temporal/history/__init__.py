"""The stored format, and reading sagas from histories and the visibility store."""
