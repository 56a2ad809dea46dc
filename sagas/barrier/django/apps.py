"""The Django application that owns the barrier's table."""

from django.apps import AppConfig


class BarrierConfig(AppConfig):
    name = "sagas.barrier.django"
    label = "sagas_barrier"
    verbose_name = "Saga barrier"
