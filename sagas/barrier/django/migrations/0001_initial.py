"""Creates the barrier's table."""

from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            name="BarrierRow",
            fields=[
                ("pk", models.CompositePrimaryKey("key", "kind", serialize=False)),
                ("key", models.CharField(max_length=255)),
                ("kind", models.CharField(max_length=6)),
                ("result", models.TextField(null=True)),
                ("created_at", models.DateTimeField()),
            ],
            options={"db_table": "sagas_barrier", "default_permissions": ()},
        ),
    )
