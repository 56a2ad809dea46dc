import html
import re
from datetime import UTC, datetime, timedelta

from sagas import Report, StepReport
from sagas.analysis.flow_builder import build_saga_flow
from sagas.analysis.outline import build_outline
from sagas.analysis.run_diagram import render_run_diagram
from sagas.analysis.saga_diagram import render_saga_diagram
from tests.analysis import graph_sagas, valid_sagas
from tests.analysis.command import run_sagas_command
from tests.docs.pages import read_code_blocks
from tests.histories.test_histories import read_saved_report

MARKUP_TEXT = (
    'x"]) --> <img src=x> `a` *b* _c_ $$d$$ fa:fa-car %%{init}%% #35; &lt; |é direction TB'
)


def parse_labels(chart):
    """Return the unescaped label of each node in the Mermaid source `chart`, by node id."""
    matches = re.findall(
        r'^ +(?:subgraph )?(n\d+) ?[\[({/]+"([^"]*)"[\])}/]+$', chart, re.MULTILINE
    )
    return {
        node_id: html.unescape(text.replace("<br>", "\n").replace("#", "&#"))
        for node_id, text in matches
    }


def parse_edges(chart):
    names = {node_id: text.partition("\n")[0] for node_id, text in parse_labels(chart).items()}
    matches = re.findall(r'(n\d+) -\.?->(?:\|"([^"]*)"\|)? (n\d+)', chart)
    return {
        " > ".join(filter(None, [names[source_id], text, names[target_id]]))
        for source_id, text, target_id in matches
    }


def render_saga(saga):
    return render_saga_diagram(build_outline(saga.name, build_saga_flow(saga)))


async def test_graph_command_output_matches_documentation():
    result = await run_sagas_command("graph", "tests.analysis.graph_sagas:place_order")
    documented_outputs = [
        block.content
        for block in read_code_blocks("docs/how-to/checking.md")
        if block.info == "text"
    ]
    assert (result.exit_code, result.stdout in documented_outputs) == (0, True), result.stdout


async def test_mermaid_output_has_edges_for_branches_parallel_groups_handlers_and_pivot():
    result = await run_sagas_command("graph", "tests.analysis.graph_sagas:place_order", "--mermaid")
    assert parse_edges(result.stdout) == {
        "place_order > reserve",
        "place_order > quote",
        "reserve > compensation > release",
        "reserve > if large",
        "quote > if large",
        "if large > yes > wait for approval",
        "if large > no > book",
        "wait for approval > book",
        "book > compensation > unbook",
        "book > pivot on capture",
        "try > except NoCapacity > pivot on capture",
        "pivot on capture > email",
        "email > done",
    }
    assert result.stdout in [block.content for block in read_code_blocks("docs/how-to/checking.md")]


def test_loop_diagram_has_iteration_and_break_edges():
    assert parse_edges(render_saga(valid_sagas.retry_pivot_step)) >= {
        "for card in cards > each time > pivot on capture",
        "pivot on capture > if the loop ran out",
        "if the loop ran out > yes > raise Declined",
        "if the loop ran out > no > email",
    }


def test_task_group_is_rendered_as_parallel_branches():
    assert parse_edges(render_saga(graph_sagas.run_task_group)) >= {
        "run_task_group > quote",
        "run_task_group > book",
        "run_task_group > reserve",
        "quote > pivot",
        "book > pivot",
        "reserve > pivot",
    }


async def test_json_output_has_pivot_position_of_each_transaction_node():
    result = await run_sagas_command("graph", "tests.analysis.invalid_sagas:Checkout", "--json")
    parts = [
        (node["label"], node["side"]) for block in result.json["parts"] for node in block["parts"]
    ]
    assert parts == [("pivot", "before"), ("email", "past"), ("email", "before")]


async def test_run_diagram_follows_execution_order():
    assert parse_edges(render_run_diagram(await read_saved_report("parallel"))) == {
        "parallel_order > reserve",
        "parallel_order > authorize",
        "reserve > pivot on capture",
        "authorize > pivot on capture",
        "pivot on capture > release",
        "pivot on capture > void",
        "release > COMPENSATED",
        "void > COMPENSATED",
    }
    stuck_labels = parse_labels(
        render_run_diagram(await read_saved_report("stuck-rolling-back"))
    ).values()
    assert (
        "release\nfailed to compensate reserve\nConnectionError: the stock service is down"
        in stuck_labels
    )


def test_pivot_without_step_is_rendered_between_adjacent_steps():
    pivoted_at = datetime(2027, 1, 1, tzinfo=UTC)
    steps = [
        StepReport(
            call=1,
            name="A",
            key="",
            state="DONE",
            started_at=pivoted_at - timedelta(1),
            finished_at=pivoted_at,
        ),
        StepReport(call=2, name="B", key="", started_at=pivoted_at, past_pivot=True),
    ]
    report = Report(
        id="1", saga="S", status="RUNNING", pivoted=True, pivoted_at=pivoted_at, steps=steps
    )
    assert parse_edges(render_run_diagram(report)) == {
        "S > A",
        "A > pivot",
        "pivot > B",
        "B > RUNNING",
    }


def test_markup_in_saga_id_is_escaped_in_mermaid():
    chart = render_run_diagram(Report(id=f"{MARKUP_TEXT}\n\x1b[2J", saga="end"))
    assert list(parse_labels(chart).values()) == [f"end\n{MARKUP_TEXT}\\n\\x1b[2J", "PENDING"]
    assert not re.search(r"<img|[`*$%&|\x1b]|fa:|direction ", chart)


async def test_markup_in_saga_name_is_escaped_in_terminal():
    result = await run_sagas_command("graph", "tests.analysis.graph_sagas:compare_escape_sequence")
    assert result.stdout == "[red]:x:[/red]\n└── if text == '\\x1b[2J'\n    └── pivot\n"
