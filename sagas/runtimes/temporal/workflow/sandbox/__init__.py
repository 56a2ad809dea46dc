"""Gives a saga the checks and the isolation of Temporal's sandbox, with its modules imported once.

The sandbox would import the saga's modules again for every run. That repeats their import side
effects, duplicates their classes, and is most of the CPU time of a short saga.

- `bytecode`: the globals that a code object loads and mutates.
- `restricted_members`: the objects that a `SandboxMatcher` restricts.
- `mutated_globals`, `module_copies`: a run's own copy of module globals.
- `run_sandbox`: one run's copies, and the decision to block the run.
- `monitor`: detects restricted calls in application code, with `sys.monitoring`.
- `importer`: applies the SDK's restrictions to each activation of the library's workflow classes.
"""
