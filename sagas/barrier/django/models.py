"""Declares the table of `sagas.barrier.rows` to Django, for `migrate`, `flush` and `dumpdata`."""

from django.db import models

from sagas.barrier.rows import MAX_KEY_LENGTH, MAX_KIND_LENGTH, TABLE_NAME


class BarrierRow(models.Model):
    pk = models.CompositePrimaryKey("key", "kind")
    key = models.CharField(max_length=MAX_KEY_LENGTH)
    kind = models.CharField(max_length=MAX_KIND_LENGTH)
    result = models.TextField(null=True)
    created_at = models.DateTimeField()

    class Meta:
        db_table = TABLE_NAME
        default_permissions = ()
