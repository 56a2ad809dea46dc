"""Finds and loads workflow histories that were saved as JSON files."""

import json
from pathlib import Path

from google.protobuf.json_format import ParseError
from temporalio.client import WorkflowHistory

from sagas.definitions.errors import InvalidValue


def find_history_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else every `.json` file under it, sorted.

    Raises:
        InvalidValue: A directory cannot be read, or `path` contains no `.json` file.
    """

    def raise_read_error(error: OSError) -> None:
        raise InvalidValue(f"{error.filename} cannot be read: {error.strerror}; check the path")

    if path.is_file():
        return [path]
    # `rglob` would silently skip an unreadable directory.
    files = [
        directory / name
        for directory, _, names in path.walk(on_error=raise_read_error)
        for name in names
    ]
    if json_files := sorted(file for file in files if file.suffix.lower() == ".json"):
        return json_files
    raise InvalidValue(
        f"{path} has no .json file; save histories there with "
        "`temporal workflow show --workflow-id ID --output json > ID.json`"
    )


def load_history(file: Path) -> WorkflowHistory:
    """Load `file`, a history saved by the Temporal CLI, the Temporal UI or an SDK.

    Raises:
        InvalidValue: `file` cannot be opened, or does not contain a complete history.
    """
    fix = "save it with `temporal workflow show --output json`, or download it encoded from the UI"
    try:
        data = json.loads(file.read_bytes())
        events = WorkflowHistory.from_json(
            "", {"events": data} if isinstance(data, list) else data
        ).events
    except OSError as error:
        raise InvalidValue(f"the file cannot be opened: {error.strerror}") from None
    except (ValueError, TypeError, AttributeError, ParseError) as error:
        problem = f"the file is not a workflow history ({str(error)[:200]})"
        raise InvalidValue(f"{problem}; {fix}") from None
    # The UI saves events in display order, which may be descending.
    events = sorted(events, key=lambda event: event.event_id)
    is_contiguous = [event.event_id for event in events] == list(range(1, len(events) + 1))
    if not (events and is_contiguous and all(event.WhichOneof("attributes") for event in events)):
        raise InvalidValue(f"the history in the file has missing or incomplete events; {fix}")
    start_attributes = events[0].workflow_execution_started_event_attributes
    return WorkflowHistory(start_attributes.workflow_id or file.stem, events)
