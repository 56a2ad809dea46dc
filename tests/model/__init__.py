"""A seeded model-based test: generated sagas and fault schedules, checked against a ledger.

`python -m tests.model --seed N --count M` runs it outside pytest. It uses only the public API.

- `plans`, `generator`: a saga's steps and fault schedule, and their generation from a seed.
- `ledger`, `values`, `steps`, `interpreter`, `worker`: the application under test.
- `driver`, `runner`: the faults of one saga, and those of the server and the worker.
- `oracle`: the guarantee. `mechanisms`: the monkeypatches of `--disable`.
"""
