"""Calls that are not replay-safe: they return a different value or repeat a side effect."""

import random
import re
from typing import NamedTuple


class Hazard(NamedTuple):
    problem: str
    fix: str


_CLOCK = Hazard("reads the wall clock", "use sagas.now()")
_IO = Hazard("performs I/O", "move the call into a step")
_IO_PACKAGES = "requests|httpx|aiohttp|urllib3|redis|psycopg2?|asyncpg|aiosqlite|sqlalchemy|boto3"
_IO_METHODS = "get|set|post|put|patch|delete|head|request|send|stream|connect|begin|execute|client"
_HAZARDS_BY_PATTERN = {
    r"time\.(time|monotonic|perf_counter|process_time)(_ns)?": _CLOCK,
    r"_?datetime\.date(time)?\.(now|utcnow|today)": _CLOCK,
    r"time\.sleep": Hazard("blocks the workflow thread", "use await asyncio.sleep(...)"),
    r"uuid\.uuid[1467]": Hazard("returns a random value", "use sagas.uuid4()"),
    r"random\.\w+|secrets\.(token_\w+|randbelow)|(posix|nt)\.urandom": Hazard(
        "returns a random value",
        "use workflow.random(), or generate the value in a step",
    ),
    r"os\.getenv|os\._Environ\.\w+": Hazard(
        "reads the environment, which differs between workers",
        "pass the value as an argument, or read it in a step",
    ),
    r"(_?io|builtins)\.(open|input)|(posix|nt|os)\.(system|remove|unlink|listdir|makedirs)": _IO,
    r"pathlib\.(\w+\.)?\w*Path\.((read|write)_\w+|open|exists|unlink|mkdir|touch|iterdir)": _IO,
    r"subprocess\.(run|call|check_\w+|Popen)|shutil\.(copy\w*|move|rmtree)": _IO,
    r"socket\.(socket|create_connection)|smtplib\.SMTP\w*|urllib\.request\.urlopen": _IO,
    r"_?sqlite3\.(connect|Connection\.(execute\w*|commit))": _IO,
    r"asyncio\.\w+\.(to_thread|open_connection|create_subprocess_\w+)": _IO,
    rf"({_IO_PACKAGES})(\._?api)?\.({_IO_METHODS})": _IO,
    rf"({_IO_PACKAGES})\.[\w.]*(Client|Session|Connection|Engine|Redis)\.({_IO_METHODS})": _IO,
    r"sagas\.definitions\.resource\.Resource\.get": Hazard(
        "accesses a step-only resource",
        "move the call into a step",
    ),
    r"sagas\.client\.(connect\.connect|saga\.Saga\.(run|start))": Hazard(
        "calls the Temporal server",
        "await the saga directly, or move the call into a step",
    ),
}
_COMPILED_HAZARDS = [
    (re.compile(pattern), hazard) for pattern, hazard in _HAZARDS_BY_PATTERN.items()
]


def find_hazard(function: object, receiver: object = None) -> Hazard | None:
    """Return the hazard of calling `function` on `receiver` in a saga body, if there is one."""
    receiver = receiver or getattr(function, "__self__", None)
    name = getattr(function, "__name__", "")
    owner = getattr(function, "__objclass__", function)
    dotted_name = f"{getattr(owner, '__module__', '')}.{getattr(function, '__qualname__', '')}"
    # The functions of `random` are methods of a global instance. A seeded instance is replay-safe.
    if receiver is random.random.__self__:  # type: ignore[attr-defined]
        dotted_name = f"random.{name}"
    elif dotted_name == "random.Random":
        return None
    elif type(receiver).__name__ == "_Environ":
        dotted_name = f"os._Environ.{name}"
    return next(
        (hazard for pattern, hazard in _COMPILED_HAZARDS if pattern.fullmatch(dotted_name)), None
    )
