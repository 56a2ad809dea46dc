"""The rules of a saga, implemented once over the `Runtime` protocol, without Temporal.

Each module imports from its own row and those above. Runtimes use `SagaExecution`.

- `failures`, `events`, `keys`, `limits`, `call_policy`, `carried_state`, `recorded_options`,
  `update_messages`: data.
- `stack`, `state`, `report_builder`, `divergence`: what is derived from the events.
- `runtime`: the protocol. `cancellation`, `attempt`, `external_failures`: building blocks.
- `scope`, `event_log`, `task_tracker`: step records, savepoint scopes, events and running tasks.
- `settling`: the delays between an attempt and its compensation.
- `lifecycle`: the pivot, cancellation, deadlines and the decision to roll back.
- `dispatcher`, `signals`, `dead_letter`: requests and retries, signal queues, dead letters.
- `incidents`, `reconciliation`, `admission`: repairs, resets and lost tasks, when a step may start.
- `inline_compensation`, `compensation`, `step_executor`, `recovery`: running the calls.
- `child_incidents`, `children`, `saved_stack`: child workflows, and stacks that outlive their run.
- `saga_context`: the API of a saga body. `execution`: one saga from start to close.
- `saga_run`: one run of a `@saga`, with what it passes to its next run or its parent.
"""
