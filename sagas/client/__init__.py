"""Starting, awaiting, listing and repairing sagas."""
