"""A module that the tests restrict on the workflow runner."""

REGION = "eu"


def get_rate():
    return 2
