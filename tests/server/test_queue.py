"""What a waiting visitor is told."""

import logging

from hydit.host.activity import activity
from hydit.server.queue import Queue


def test_a_ticket_hears_of_slow_work_and_warnings_and_nothing_else(caplog):
    def work(ticket):
        activity.info("Building engines ...")
        logging.getLogger("hydit.backends").info("Built one.")
        logging.getLogger("hydit.pipeline").warning("A poor size.")

    with caplog.at_level("INFO", "hydit"):
        ticket = Queue(1).submit(work)
        ticket.result()
    assert ticket.activity == "Building engines ..."
    assert ticket.warnings == ["A poor size."]
