"""Gauges of open and interrupted sagas. They are read at collection time, so survive a restart."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from opentelemetry.metrics import CallbackOptions, Meter, Observation

type GaugeName = Literal[
    "in_flight",
    "currently_stuck",
    "currently_blocked",
    "currently_overdue",
    "currently_unstarted",
    "currently_interrupted",
    "staleness",
]


@dataclass(frozen=True, slots=True)
class GaugeValues:
    """The values of some gauges for one label set."""

    labels: dict[str, str]
    values: Mapping[GaugeName, float]


type GaugeSource = Callable[[], Iterable[GaugeValues]]

gauge_sources: list[GaugeSource] = []
"""Callbacks that run on the metric collection thread. For equal labels, the last one is used."""

_UNITS_AND_DESCRIPTIONS: dict[GaugeName, tuple[str, str]] = {
    "in_flight": ("{saga}", "Open sagas, including those that are STUCK or BLOCKED"),
    "currently_stuck": ("{saga}", "Sagas that are waiting for an operator"),
    "currently_blocked": ("{saga}", "Sagas whose workflow task fails repeatedly"),
    "currently_overdue": ("{saga}", "Sagas whose compensation or roll-forward step keeps failing"),
    "currently_unstarted": (
        "{saga}",
        "Sagas that were due to start, and that no worker has started",
    ),
    "currently_interrupted": ("{saga}", "INTERRUPTED sagas that need an operator"),
    "staleness": ("s", "Time since the gauges were last read from Temporal"),
}


def register_gauges(meter: Meter) -> None:
    """Create the observable gauges on `meter`."""
    for name, (unit, description) in _UNITS_AND_DESCRIPTIONS.items():
        callback = partial(_observe_gauge, name)
        meter.create_observable_gauge(f"sagas.{name}", [callback], unit, description)


def _observe_gauge(name: GaugeName, _: CallbackOptions) -> Iterator[Observation]:
    observations_by_labels = {
        tuple(gauges.labels.items()): Observation(gauges.values[name], gauges.labels)
        for source in list(gauge_sources)
        for gauges in source()
        if name in gauges.values
    }
    return iter(observations_by_labels.values())
