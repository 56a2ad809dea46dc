"""Static analysis of saga source code. Inconclusive code produces no finding.

Modules, in reading order:

- `flow`: the control-flow tree of a saga body. `values`: the abstract values of expressions.
- `flow_builder`: the entry points that build a flow. `syntax`: AST lookup and queries.
  `workflow_definition`: the metadata of a workflow class.
- `statements`, `expressions`, `calls`, `awaits`, `inlining`: the abstract interpreter, which writes
  to `builder_state`. `library_objects`: what it recognizes by name.
- `pivot_analysis`: whether each node runs before or after the pivot.
- `findings`, `hazards`, `raw_commands`, `check`: the findings of `sagas check`.
- `outline`, `saga_diagram`, `run_diagram`, `flowchart`: the trees and Mermaid flowcharts of
  `sagas graph` and `sagas show`.
"""

from typing import Any

from sagas.definitions.saga import SagaDefinition
from sagas.definitions.step import Step
from sagas.definitions.step_policy import get_missing_compensation_error


def find_missing_compensations(saga: SagaDefinition[..., Any]) -> list[str]:
    """Return a message for each `missing-compensation` error in `saga` or its children.

    A worker refuses to start if the list is not empty.
    """
    # A child saga that has no steps can still pass its pivot.
    if not any(
        (isinstance(reference, Step) and get_missing_compensation_error(reference))
        or (isinstance(reference, SagaDefinition) and reference.fn is not saga.fn)
        for reference in saga.references
    ):
        return []
    # Imported lazily: every client and command imports this module, and few need the analyzer.
    from sagas.analysis.findings import MISSING_COMPENSATION, collect_findings
    from sagas.analysis.flow_builder import build_saga_flow

    return [
        f"{finding.file}:{finding.line}: in saga {saga.name}, {finding.problem}; {finding.fix}"
        for finding in sorted(collect_findings(build_saga_flow(saga)))
        if finding.code == MISSING_COMPENSATION and finding.severity == "error"
    ]
