import socket
import subprocess
import sys

import pytest

from sagas.cli.errors import BadInputError
from sagas.cli.parsing import parse_duration
from tests.cli.terminal import find_free_port_range

SAGA_TEMPLATE = (
    "from sagas import saga\n{}\n@saga\nasync def get_answer() -> int:\n    return ANSWER\n"
)


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.mark.parametrize(
    "command", ["list", "show x", "recover --all", "worker shop", "run shop:audit_stock"]
)
async def test_unreachable_server_prints_one_error_line(idle_shop, command):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        (await idle_shop(*command.split(), "--address", address)).assert_error(
            1, address, "sagas dev"
        )


@pytest.mark.parametrize(
    ("command", "exit_code", "fragments"),
    [
        ("list --namespace nowhere", 1, ["no namespace 'nowhere'"]),
        ("list --profile nowhere", 1, ["nowhere"]),
        ("list --status stuk", 2, ["'stuk'", "STUCK"]),
        ("list --older-than soon", 2, ["'soon'", "1h30m"]),
        ("list --codec shop", 2, ["shop:NAME"]),
        ("list --codec shop:TASK_QUEUE", 2, ["is a str", "PayloadCodec"]),
        ("list --codec shop:nothing", 2, ["no attribute 'nothing'"]),
        ("retry", 2, ["--all"]),
        ("retry x --all", 2, ["not both"]),
        ("retry --status completed", 2, ["COMPLETED", "STUCK"]),
        ("show \udcff", 2, ["UTF-8"]),
        ("run shop", 2, ["several sagas", "shop:place_order"]),
        ("run shop:place_ordr", 2, ["'place_ordr'", "shop:place_order"]),
        ("run shop:audit_stock --id=", 2, ["id is ''"]),
        ("worker shp", 2, ["no module 'shp'"]),
        ("worker shp.py", 2, ["no file 'shp.py'"]),
        ("worker shop:place_order", 2, ["not a module"]),
        ("worker json", 2, ["no saga and no step"]),
        ("worker shop --build-id 7", 2, ["--deployment"]),
        ("worker shop --drain ever", 2, ["--drain 'ever'"]),
        ("worker shop --http web", 2, ["'web'", "PORT"]),
        ("dev shp", 2, ["no module 'shp'"]),
        ("dev shop --port 65000", 2, ["--ui-port"]),
    ],
)
async def test_error_names_invalid_value_and_fix(idle_shop, command, exit_code, fragments):
    (await idle_shop(*command.split())).assert_error(exit_code, *fragments)
    assert not (idle_shop.directory / ".sagas").exists()


async def test_unknown_option_suggests_closest_match(idle_shop):
    result = await idle_shop("list", "--needs-persn")
    assert (
        result.exit_code == 2
        and "--needs-person" in result.stderr
        and "Traceback" not in result.stderr
    )


@pytest.mark.parametrize(
    ("source", "fragments"),
    [
        ("\ndef (", ["SyntaxError", "broken.py:2"]),
        ("\nimport not_installed", ["not_installed", "broken.py:2"]),
        ("import os\nos.environ['NOT_SET']", ["KeyError", "NOT_SET", "broken.py:2"]),
        ("raise SystemExit(0)", ["SystemExit", "broken.py:1"]),
        ("import sagas\n@sagas.step(timout=1)\ndef charge_card(): ...", ["timout", "broken.py:2"]),
        (
            "from sagas import step\nnamed_step = step(name='x')\n"
            "@named_step\ndef reserve_stock(): ...\n@named_step\ndef charge_card(): ...",
            ["'x' is used by both"],
        ),
    ],
)
async def test_import_error_reports_file_and_line(idle_shop, source, fragments):
    write_files(idle_shop.directory, {"broken.py": source})
    (await idle_shop("worker", "broken")).assert_error(2, *fragments)


@pytest.mark.parametrize("option", ["--port", "--ui-port"])
async def test_dev_starts_nothing_when_port_is_in_use(idle_shop, option):
    port = find_free_port_range(2)
    ports = {"--port": port, "--ui-port": port + 1}
    with socket.create_server(("127.0.0.1", ports[option])):
        result = await idle_shop(
            "dev", "shop", *(f"{name}={value}" for name, value in ports.items())
        )
    result.assert_error(2, f"port {ports[option]} is in use", f"with {option}")
    assert not (idle_shop.directory / ".sagas").exists()


@pytest.mark.parametrize(
    ("target", "files"),
    [
        ("app/sagas.py", {"app/sagas.py": SAGA_TEMPLATE.format("from .constants import ANSWER")}),
        (
            "app/my-saga.py:get_answer",
            {"app/my-saga.py": SAGA_TEMPLATE.format("from constants import ANSWER")},
        ),
        ("app.flow", {"app/flow.py": SAGA_TEMPLATE.format("from app.constants import ANSWER")}),
        (
            "./src/pkg/flow.py",
            {
                "src/pkg/__init__.py": "ANSWER = 1",
                "src/pkg/flow.py": SAGA_TEMPLATE.format("from pkg import ANSWER"),
            },
        ),
    ],
)
async def test_module_is_imported_from_common_project_layouts(idle_shop, target, files):
    write_files(idle_shop.directory, files | {"app/constants.py": "ANSWER = 1"})
    result = await idle_shop(
        "run", target, "--task-queue", idle_shop.task_queue, "--no-wait", "--json"
    )
    assert (result.json["saga"], result.json["task_queue"]) == ("get_answer", idle_shop.task_queue)


async def test_file_that_shadows_library_module_is_refused(idle_shop):
    write_files(idle_shop.directory, {"sagas.py": ""})
    (await idle_shop("worker", "sagas.py")).assert_error(2, "'sagas' is another module", "rename")


@pytest.mark.parametrize(
    ("text", "expected_seconds"),
    [("90", 90), ("1h30m", 5_400), (" 1.5H ", 5_400), ("2 days", 172_800), ("250ms", 0.25)],
)
def test_parse_duration_accepts_supported_formats(text, expected_seconds):
    assert parse_duration(text, "--older-than") == expected_seconds


@pytest.mark.parametrize("text", ["", "-1h", "1h30", "1,5h", "1 month", "nan", "9999999d"])
def test_parse_duration_rejects_invalid_values(text):
    with pytest.raises(BadInputError, match="not a duration"):
        parse_duration(text, "--older-than")


def test_help_lists_every_command_without_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "sagas.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    verbs = "init dev worker run list show retry resolve reject abandon cancel recover send doctor"
    assert all(f"\n  {verb} " in result.stdout for verb in f"{verbs} check graph replay".split())
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert not imported & {"temporalio", "rich.console", "asyncio", "opentelemetry"}
