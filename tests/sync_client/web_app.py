"""A WSGI application whose client makes a request before gunicorn forks its workers."""

import os

from sagas import SyncClient, saga


@saga(task_queue=os.environ.get("TEST_QUEUE", "sagas"))
async def double_amount(amount: int) -> int:
    return amount * 2


def create_app():
    client, queue = SyncClient(), os.environ["TEST_QUEUE"]
    parent_handle = client.start(double_amount, f"{queue}-parent", 500)

    def handle_request(environ, start_response):
        amount = int(environ["PATH_INFO"].strip("/"))
        total = client.run(double_amount, f"{queue}-{amount}", amount) + parent_handle.result()
        start_response("200 OK", [])
        return [f"{total} {os.getpid()}".encode()]

    return handle_request
