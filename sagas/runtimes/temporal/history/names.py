"""The names that histories store. Changing one breaks the replay or the reading of stored sagas."""

RECOVERY_WORKFLOW = "sagas.recover"
ACKNOWLEDGEMENT_WORKFLOW = "sagas.acknowledge"
EXIT_LOCK_WORKFLOW = "sagas.exit_lock"
RECOVERY_REQUEST_WORKFLOW = "sagas.request_recovery"
SWEEP_WORKFLOW = "sagas.sweep"
UNPOLLED_TASK_QUEUE = "sagas.unpolled"
AUTOMATIC_OPERATOR = "when_interrupted"
RESUME_REASON_PREFIX = "sagas.resume:"
PAGE_WORKFLOW = "sagas.page"
LOCK_WORKFLOW = "sagas.lock"
LOCK_MONITOR_WORKFLOW = "sagas.lock_monitor"

RECONCILE_ACTIVITY = "sagas.audit"
NO_OP_ACTIVITY = "sagas.catch_up"
READ_STACK_ACTIVITY = "sagas.read_debts"
READ_TRACE_ACTIVITY = "sagas.read_trace"
READ_SIGNALS_ACTIVITY = "sagas.read_signals"
READ_LOST_TASK_ACTIVITY = "sagas.read_lost_task"
READ_ARGUMENTS_ACTIVITY = "sagas.read_arguments"
READ_OUTCOME_ACTIVITY = "sagas.read_outcome"
START_RECOVERY_ACTIVITY = "sagas.start_recovery"
SWEEP_ACTIVITY = "sagas.sweep_task_queue"
INSPECT_CHILD_ACTIVITY = "sagas.inspect_child"
CHECK_OWNER_ACTIVITY = "sagas.check_owner"
REQUEST_LOCKS_ACTIVITY = "sagas.request_locks"
END_LOCK_WAIT_ACTIVITY = "sagas.end_lock_wait"
RELEASE_LOCKS_ACTIVITY = "sagas.release_locks"
START_LOCK_MONITOR_ACTIVITY = "sagas.start_lock_monitor"
CHECK_LOCK_WAIT_ACTIVITY = "sagas.check_lock_wait"
RESERVED_PREFIX = "sagas."

NOT_REGISTERED_ERROR_TYPE = "NotFoundError"
"""The SDK's error type for an activity that the worker does not have."""

UNRECORDED_RESULT_ERROR_TYPE = "ResultNotRecorded"
"""A local step whose result did not fit in its batch. It is repeated as a regular activity."""

ROLLED_BACK_ERROR_TYPE = "RolledBack"
NOT_COMPENSABLE_ERROR_TYPE = "NotCompensable"
"""Closes a recovery that has left its completed saga as it was."""

UPDATE_REPLY_ERROR_TYPE = "UpdateReply"
LATE_REFUSAL_ERROR_TYPE = "UpdateRefusedAfterAcceptance"
"""Has the `UpdateReply` of an update that has no result in its details."""

APPLICATION_UPDATE = "sagas.update"
REPAIR_UPDATE = "sagas.repair"
REPAIR_CALL_UPDATE = "sagas.repair_call"
RETRY_TASK_SIGNAL = "sagas.retry_task"
VERIFY_SIGNAL = "sagas.verify"
DELAY_SIGNAL = "sagas.delayed"
CHILD_INCIDENT_SIGNAL = "sagas.child_incident"
WAKE_SIGNAL = "sagas.lock_changed"
CHECK_SIGNAL_QUERY = "sagas.check_signal"
CHECK_TYPED_SIGNAL_QUERY = "sagas.check_typed_signal"

RECORD_MEMO_KEY = "sagas"
FULL_RECORD_MEMO_KEY = "sagas.record"
OPTIONS_MEMO_KEY = "sagas.options"
FORMAT_MEMO_KEY = "sagas.format"
CARRIED_STATE_MEMO_KEY = "sagas.carried"
CONTEXT_MEMO_KEY = "sagas.context"
CONTEXT_HEADER = "sagas-context"
RECORDED_CONTEXT_HEADER = "sagas-context-recorded"
HEARTBEAT_HEADER = "sagas-heartbeat"
HEARTBEAT_DETAILS_KEY = "sagas_heartbeat"
CARRIED_STATE_HEADER = "sagas-carried"
BATCH_HEADER = "sagas-batch"
PARENT_MEMO_KEY = "sagas.parent"
ATTEMPT_METADATA_KEY = "sagas-attempt"
BATCHED_METADATA_KEY = "sagas-batched"
DIGEST_METADATA_KEY = "sagas-call"
INTERRUPTED_METADATA_KEY = "sagas-interrupted"
FIRST_RUN_METADATA_KEY = "sagas-first-run"
CANCELLED_METADATA_KEY = "sagas-cancelled"

RESET_PATCH = "sagas-reset"
CATCH_UP_PATCH = "sagas-catch-up-{}"
ROLLBACK_REQUEST_PATCH = "sagas-rollback-request-{}"
RESUME_PATCH = "sagas-resume-{}"
FIRST_TASK_PATCH = "sagas-first-task"
LOST_TASK_PATCH = "sagas-lost-task"
VERIFY_PATCH = "sagas-verify-{}"
RULE_PATCH = "sagas-rule-{}"
CODEC_PATCH = "sagas-codec-{}"
STORAGE_PATCH = "sagas-storage-{}"
ARGUMENTS_PATCH = "sagas-arguments-{}"
RECONCILE_PATCH = "sagas-audit-{}"
SEARCH_ATTRIBUTES_PATCH = "sagas-listed-{}"
LATE_ATTRIBUTES_PATCH = "sagas-listed-late-{}"


def get_acknowledgement_id(saga_id: str, run_id: str) -> str:
    """Return the id of the workflow that records the acknowledgement of one run of a saga."""
    return f"ack:{run_id}:{saga_id}"


def get_recovery_request_id(saga_id: str, run_id: str) -> str:
    """Return an id that `get_recovered_saga_id` and `get_recovered_run_id` also parse."""
    return f"request:{run_id}:{saga_id}"


def get_exit_lock_id(saga_id: str) -> str:
    return f"sagas.exit_lock:{saga_id}"


def get_lock_workflow_id(table_id: str) -> str:
    return f"{LOCK_WORKFLOW}:{table_id}"


def get_sweep_id(task_queue: str) -> str:
    """Return the id of the schedule that recovers the interrupted sagas of `task_queue`."""
    return f"sagas.sweep:{task_queue}"


def get_page_workflow_id(page_id: str) -> str:
    return f"stack-page:{page_id}"
