import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import sagas
import workers
from sagas import DefinitionError, Saga, pivot, saga
from sagas.analysis import find_missing_compensations
from sagas.analysis.check import check_modules
from sagas.analysis.findings import collect_findings
from sagas.analysis.flow_builder import build_saga_flow
from tests.analysis import invalid_sagas, valid_sagas
from tests.analysis.command import run_sagas_command
from tests.analysis.shop import reserve_stock, send_email

PRELUDE = "from sagas import *\nfrom tests.analysis.shop import *"


def test_findings_match_expected_lines_and_codes():
    lines = Path(invalid_sagas.__file__).read_text().splitlines()
    markers = [(number, re.search(r"# ! (\S+)$", line)) for number, line in enumerate(lines, 1)]
    findings = check_modules([invalid_sagas]).findings
    assert {(finding.line, finding.code) for finding in findings} == {
        (number, marker[1]) for number, marker in markers if marker
    }
    assert {finding.file for finding in findings} == {invalid_sagas.__file__}
    assert all(finding.fix for finding in findings)


@pytest.mark.parametrize(
    "name", [name for name, member in vars(valid_sagas).items() if isinstance(member, Saga)]
)
def test_valid_saga_has_no_findings(name):
    assert collect_findings(build_saga_flow(getattr(valid_sagas, name))) == set()


def test_compensation_needed_by_one_saga_is_not_reported_as_dead():
    assert check_modules([valid_sagas]).findings == []


def test_example_sagas_have_no_findings():
    names = [module.name for module in pkgutil.iter_modules(workers.__path__, "workers.")]
    check_result = check_modules(
        [importlib.import_module(name) for name in names if "__" not in name]
    )
    assert {"place_order", "book_trip", "provision_tenant"} <= set(check_result.sagas)
    assert (check_result.findings, check_result.unread) == ([], [])


async def test_worker_constructor_reports_every_missing_compensation(client):
    with pytest.raises(DefinitionError) as error_info:
        sagas.Worker(
            client,
            invalid_sagas.send_email_before_pivot,
            invalid_sagas.send_email_with_enforce_policy,
        )
    first_problem, second_problem = error_info.value.problems
    assert re.match(
        r".*invalid_sagas\.py:\d+: in saga send_email_before_pivot, step email runs", first_problem
    )
    assert "@send_email.compensation" in second_problem


@pytest.mark.parametrize("policy", ["warn", "off"])
def test_missing_compensation_is_not_an_error_unless_policy_is_enforce(policy):
    assert (
        find_missing_compensations(invalid_sagas.send_email_before_pivot.options(policy=policy))
        == []
    )


def test_nested_saga_policy_overrides_outer_policy():
    assert len(find_missing_compensations(invalid_sagas.call_enforcing_saga)) == 1


@pytest.mark.parametrize("has_pivot", [True, False])
def test_analysis_resolves_closure_variables(has_pivot):
    first_step, second_step = reserve_stock, send_email

    @saga
    async def call_closure_steps():
        await first_step()
        if has_pivot:
            await pivot()
        await second_step()

    assert len(find_missing_compensations(call_closure_steps)) == (not has_pivot)


def test_saga_without_source_has_no_errors_and_is_listed_as_unread(write_module):
    module = write_module(
        PRELUDE, 'exec("@saga\\nasync def send_without_source():\\n await send_email()")'
    )
    assert find_missing_compensations(module.send_without_source) == []
    assert check_modules([module]).unread == ["send_without_source"]


def test_saga_that_crashes_analyzer_has_no_errors_and_is_listed_as_unread(write_module):
    body = "calls = [send_email()]; calls.append(calls); await asyncio.gather(*calls)"
    module = write_module(PRELUDE, f"import asyncio\n@saga\nasync def gather_cyclic_list(): {body}")
    assert find_missing_compensations(module.gather_cyclic_list) == []
    assert check_modules([module]).unread == ["gather_cyclic_list"]


def test_inlining_of_exponential_call_tree_is_bounded(write_module):
    functions = [
        f"async def call_level_{depth}():\n" + f"    await call_level_{depth + 1}()\n" * 10
        for depth in range(10)
    ]
    leaf_function = "async def call_level_10():\n    await reserve_stock()"
    module = write_module(
        PRELUDE,
        *functions,
        leaf_function,
        "@saga\nasync def call_function_tree():\n    await send_email()\n    await call_level_0()",
    )
    assert len(find_missing_compensations(module.call_function_tree)) == 1


async def test_check_command_prints_file_line_and_fix():
    result = await run_sagas_command("check", "tests/analysis/invalid_sagas.py")
    assert result.exit_code == 1
    assert re.match(
        r"tests/analysis/invalid_sagas.py:\d+: error: step email runs before the pivot .*\n"
        r"  fix: add @send_email.compensation",
        result.stdout,
    )


async def test_check_command_exits_0_on_warning(write_module):
    module = write_module(
        PRELUDE, "@saga(policy='warn')\nasync def send_with_warning():\n    await send_email()"
    )
    result = await run_sagas_command("check", module.__file__, "--json")
    assert (result.exit_code, result.json["ok"], result.json["sagas"]) == (
        0,
        True,
        ["send_with_warning"],
    )
    assert [(finding["line"], finding["severity"]) for finding in result.json["findings"]] == [
        (5, "warning")
    ]


async def test_check_command_exits_2_for_module_without_sagas():
    result = await run_sagas_command("check", "tests.analysis.shop")
    assert result.exit_code == 2
    assert "tests.analysis.shop has no saga" in result.stderr
