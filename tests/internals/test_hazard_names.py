"""`analysis.hazards` matches functions by the module and qualified name of their implementation.

An upgrade can move a function to another module. These tests look up functions and call none.
"""

import inspect
import os
import random
from pkgutil import resolve_name

import pytest

from sagas.analysis import hazards
from sagas.analysis.hazards import find_hazard

FUNCTIONS_BY_PROBLEM = {
    "reads the wall clock": """
        time:time time:time_ns time:monotonic time:monotonic_ns time:perf_counter
        time:perf_counter_ns time:process_time time:process_time_ns
        datetime:datetime.now datetime:datetime.utcnow datetime:datetime.today datetime:date.today
    """,
    "blocks the workflow thread": "time:sleep",
    "returns a random value": """
        uuid:uuid1 uuid:uuid4 uuid:uuid6 uuid:uuid7 random:random random:randint random:choice
        secrets:token_hex secrets:token_bytes secrets:token_urlsafe secrets:randbelow os:urandom
    """,
    "reads the environment, which differs between workers": """
        os:getenv os:environ.get os:environ.copy
    """,
    "performs I/O": """
        builtins:open builtins:input io:open os:system os:remove os:unlink os:listdir os:makedirs
        pathlib:Path.read_text pathlib:Path.read_bytes pathlib:Path.write_text
        pathlib:Path.write_bytes pathlib:Path.open pathlib:Path.exists pathlib:Path.unlink
        pathlib:Path.mkdir pathlib:Path.touch pathlib:Path.iterdir
        subprocess:run subprocess:call subprocess:check_call subprocess:check_output
        subprocess:Popen shutil:copy shutil:copytree shutil:move shutil:rmtree
        socket:socket socket:create_connection smtplib:SMTP smtplib:SMTP_SSL urllib.request:urlopen
        sqlite3:connect sqlite3:Connection.execute sqlite3:Connection.executemany
        sqlite3:Connection.commit asyncio:to_thread asyncio:open_connection
        asyncio:create_subprocess_exec asyncio:create_subprocess_shell
        requests:get requests:post requests:Session.get urllib3:request
        httpx:get httpx:stream httpx:Client.post httpx:AsyncClient.get
        psycopg:connect psycopg:Connection.execute psycopg:AsyncConnection.execute
        aiosqlite:Connection.execute
        sqlalchemy:Engine.begin sqlalchemy:Connection.execute sqlalchemy.orm:Session.execute
        sqlalchemy.ext.asyncio:AsyncEngine.connect sqlalchemy.ext.asyncio:AsyncSession.execute
    """,
    "accesses a step-only resource": "sagas:Resource.get",
    "calls the Temporal server": "sagas:connect sagas:Saga.run sagas:Saga.start",
}
EXPECTED_PROBLEMS = {
    name: problem for problem, names in FUNCTIONS_BY_PROBLEM.items() for name in names.split()
}


def resolve_function(name):
    """Resolve `module:path`. As in the analysis, a built-in class method is left unbound."""
    function = resolve_name(name)
    if inspect.isbuiltin(function) and isinstance(function.__self__, type):
        return inspect.getattr_static(function.__self__, function.__name__)
    return function


@pytest.mark.parametrize("name", EXPECTED_PROBLEMS)
def test_function_matches_hazard_pattern(name):
    hazard = find_hazard(resolve_function(name))
    assert hazard and hazard.problem == EXPECTED_PROBLEMS[name]


@pytest.mark.parametrize(
    "entry", hazards._COMPILED_HAZARDS, ids=lambda entry: entry[0].pattern[:30]
)
def test_every_hazard_pattern_matches_tested_function(entry, monkeypatch):
    monkeypatch.setattr(hazards, "_COMPILED_HAZARDS", [entry])
    assert any(find_hazard(resolve_function(name)) for name in EXPECTED_PROBLEMS)


def test_environ_is_recognized_by_private_class_name():
    assert type(os.environ).__name__ == "_Environ"
    assert find_hazard(type(os.environ).get, os.environ)
    assert find_hazard(dict.get, {"name": "value"}) is None


def test_random_functions_are_bound_to_one_global_instance():
    assert random.randint.__self__ is random.random.__self__
    assert find_hazard(random.Random) is None
    assert find_hazard(random.Random(1).random) is None
