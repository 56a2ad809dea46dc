"""The barrier for Django. Add `"sagas.barrier.django"` to `INSTALLED_APPS` for its table."""
