"""Builds the project of docs/how-to/django.md, and runs it with `sagas worker`."""

import json
import sys

import pytest

from tests.cli.terminal import Terminal
from tests.docs.pages import extract_python_source
from tests.support.backends import wait_until

PAGE = "docs/how-to/django.md"
SETTINGS_SOURCE = """
SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = "test", ["testserver"], "config.urls"
INSTALLED_APPS = ["shop"]
LOGGING = {
    "version": 1,
    "handlers": {
        "console": {"class": "logging.StreamHandler"},
        "file": {"class": "logging.FileHandler", "filename": "django.log"},
    },
    "root": {"handlers": ["console", "file"], "level": "ERROR"},
}
"""
URLS_SOURCE = """
from django.urls import path
from shop.views import check_out
urlpatterns = [path("orders/<order_id>", check_out)]
"""
REQUESTS_SOURCE = """
import django
django.setup()
from django.test import Client
for order_id, card in [(1, "valid"), (1, "valid"), (1, "other"), (2, "declined")]:
    response = Client().post(f"/orders/{order_id}", {"sku": f"sku-{order_id}", "card": card})
    print("response", response.status_code, response.json().get("hold_id"))
"""


@pytest.fixture
async def project(tmp_path, postgres, address, namespace):
    database_settings = postgres.get_django_settings()
    database_settings["OPTIONS"]["application_name"] = namespace
    sources = {
        path: extract_python_source(PAGE, path)
        for path in ("config/settings.py", "shop/models.py", "shop/orders.py", "shop/views.py")
    }
    base_settings = f"{SETTINGS_SOURCE}DATABASES = { {'default': database_settings}!r}\n"
    sources["config/settings.py"] = base_settings + sources["config/settings.py"]
    sources |= {"config/urls.py": URLS_SOURCE, "shop/__init__.py": ""}
    for path, source in sources.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(source)
    server = {"TEMPORAL_ADDRESS": address, "TEMPORAL_NAMESPACE": namespace}
    async with Terminal(tmp_path, DJANGO_SETTINGS_MODULE="config.settings", **server) as terminal:
        yield terminal


async def run_python(project, *args):
    process = project.start_process(*args, program=sys.executable)
    assert await process.wait_for_exit() == 0, process.output
    return process.output


async def test_view_runs_saga_on_worker(project, postgres, namespace):
    with postgres.sync_engine.begin() as tx:
        tx.exec_driver_sql("DROP TABLE sagas_barrier")
    await run_python(project, "-m", "django", "migrate", "--run-syncdb")
    worker = await project.start_worker("shop.orders", "--log-format", "json")

    output = await run_python(project, "-c", REQUESTS_SOURCE)

    responses = [line.split()[1:] for line in output.splitlines() if line.startswith("response")]
    assert responses == [["200", "1"], ["200", "1"], ["409", "None"], ["402", "None"]]
    assert postgres.fetch_column("SELECT sku FROM shop_hold") == ["sku-1"]
    assert sorted(row[1] for row in postgres.read_barrier_rows()) == ["action", "action", "undo"]
    backends_query = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{namespace}'"
    await wait_until(lambda: not postgres.fetch_column(backends_query))
    (ready_line,) = [line for line in worker.output.splitlines() if "worker is ready" in line]
    assert json.loads(ready_line)
    assert "worker is ready" in (project.directory / "django.log").read_text()


async def test_command_sets_up_django_or_names_the_settings_module(project):
    result = await project("check", "shop/orders.py")
    assert result.exit_code == 0, result
    result = await project("worker", "shop.orders", DJANGO_SETTINGS_MODULE="config.missing")
    result.assert_error(2, "DJANGO_SETTINGS_MODULE='config.missing'")
    result = await project("worker", "shop.orders", DJANGO_SETTINGS_MODULE="")
    result.assert_error(2, "DJANGO_SETTINGS_MODULE")
