import json
import signal
from urllib.parse import quote

import pytest

from sagas import Report, Status


async def test_completed_saga_prints_timeline_result_and_ui_url(shop):
    order = shop.create_order()
    result = await shop("run", "shop:place_order", *order.run_arguments)
    assert result.exit_code == 0
    assert order.effects == ["reserve", "charge", "ship"]
    expected_sequence = ("reserve_stock", "charge_card", "pivot", "ship_order", "parcel for")
    indexes = [result.stdout.index(fragment) for fragment in expected_sequence]
    assert indexes == sorted(indexes)
    port = int(shop.env["TEMPORAL_ADDRESS"].rpartition(":")[2])
    assert f":{port + 1000}/namespaces/default/workflows/{quote(order.id)}/" in result.stdout


@pytest.mark.parametrize(
    ("faults", "exit_code", "status", "effects"),
    [
        ({}, 0, Status.COMPLETED, ["reserve", "charge", "ship"]),
        ({"charge": "reject"}, 3, Status.COMPENSATED, ["reserve", "release"]),
        ({"ship": "carrier down"}, 4, Status.STUCK, ["reserve", "charge"]),
    ],
)
async def test_exit_code_and_json_reflect_final_status(shop, faults, exit_code, status, effects):
    order = shop.create_order(**faults)
    result = await shop("run", "shop.py:place_order", *order.run_arguments, "--json")
    assert (result.exit_code, Report.model_validate(result.json).status) == (exit_code, status)
    assert result.json["result"] == ("parcel for 100" if exit_code == 0 else None)
    assert order.effects == effects


async def test_same_id_attaches_and_different_input_is_refused(shop):
    order = shop.create_order()
    for _ in range(2):
        assert (await shop("run", "shop:place_order", *order.run_arguments)).exit_code == 0
    conflict_result = await shop(
        "run", "shop:place_order", "--id", order.id, "--input", '{"name": "x"}'
    )
    conflict_result.assert_error(2, order.id, "a different value for argument order")
    assert order.effects == ["reserve", "charge", "ship"]


@pytest.mark.parametrize(
    ("input_option", "expected"),
    [('{"name": "é", "suffix": "?"}', "é?"), ('["ab", 2]', "abab!"), ("-", "piped!")],
)
async def test_input_accepts_object_or_array_for_several_parameters(shop, input_option, expected):
    result = await shop(
        "run", "shop:repeat_name", "--input", input_option, "--json", stdin=b'["piped"]'
    )
    assert result.json["result"] == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_input_file_accepts_common_encodings(shop, tmp_path, encoding):
    (input_path := tmp_path / "my input.json").write_text('{\r\n\t"name": "Zoë"\r\n}\r\n', encoding)
    result = await shop("run", "shop:repeat_name", "--input", f"@{input_path}", "--json")
    assert result.json["result"] == "Zoë!"


async def test_run_prints_progress_and_sigint_leaves_saga_running(shop):
    order = shop.create_order(charge="hang")
    process = shop.start_process("run", "shop:place_order", *order.run_arguments)
    await process.wait_for_output("charge_card    running")
    process.send_signal(signal.SIGINT)
    assert await process.wait_for_exit() == 130
    assert f"sagas show {order.id}" in process.output and "Traceback" not in process.output
    order.set_faults(charge="")
    await order.wait_for_report(Status.COMPLETED)


async def test_run_reports_missing_worker_and_leaves_saga_open(idle_shop):
    result = await idle_shop(
        "run", "shop:place_order", *idle_shop.create_order().run_arguments, "--timeout", "0.1s"
    )
    assert result.exit_code == 5
    assert (
        "PENDING" in result.stdout
        and f"no worker polls task queue '{idle_shop.task_queue}'" in result.stdout
    )


async def test_no_wait_exits_zero_after_saga_starts(idle_shop):
    order = idle_shop.create_order()
    result = await idle_shop("run", "shop:place_order", *order.run_arguments, "--no-wait", "--json")
    assert (result.exit_code, result.json["id"], result.json["status"]) == (0, order.id, "PENDING")


@pytest.mark.parametrize(
    ("target", "input_option", "fragments"),
    [
        ("place_order", '{"name": "a", "cents": "many"}', ["cents", "integer"]),
        ("place_order", '{"order": {"name": "a"}}', ["remove the outer object"]),
        ("place_order", '{"name": "a", "name": "b"}', ["duplicate key 'name'"]),
        ("place_order", "{name: a}", ["not JSON", "column 2"]),
        ("place_order", "order.json", ["@ before a file"]),
        ("place_order", "@missing.json", ["missing.json", "No such file"]),
        ("place_order", "@latin.json", ["latin.json", "save it as UTF-8"]),
        ("place_order", "@large.json", ["bytes"]),
        ("place_order", "@deep.json", ["deep.json"]),
        ("place_order", None, ["missing the argument order", "--input"]),
        ("repeat_name", '"a"', ["repeat_name(name, times, suffix)", "an object"]),
        ("repeat_name", '{"name": "a", "tmies": 2}', ["no parameter 'tmies'"]),
        ("repeat_name", '{"times": 2}', ["missing the argument name"]),
        ("repeat_name", '["a", 1, "b", 2]', ["got 4 arguments; pass at most 3"]),
    ],
)
async def test_invalid_input_is_reported_and_no_saga_starts(
    idle_shop, target, input_option, fragments
):
    (idle_shop.directory / "latin.json").write_text('{"name": "Zoë"}', "latin-1")
    (idle_shop.directory / "large.json").write_text(json.dumps({"name": "x" * 2_000_000}))
    (idle_shop.directory / "deep.json").write_text("[" * 1_000_000)
    saga_id, input_arguments = (
        idle_shop.create_order().id,
        ("--input", input_option) if input_option else (),
    )
    (await idle_shop("run", f"shop:{target}", "--id", saga_id, *input_arguments)).assert_error(
        2, *fragments
    )
    (await idle_shop("show", saga_id)).assert_error(1, "there is no saga")


async def test_ascii_terminal_receives_complete_escaped_output(shop):
    process = shop.start_process(
        "run", "shop:repeat_name", "--input", '["Zoë"]', PYTHONIOENCODING="ascii"
    )
    assert await process.wait_for_exit() == 0
    assert 'Result   "Zo\\xeb!"' in process.output
