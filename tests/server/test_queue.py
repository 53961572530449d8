"""What a waiting visitor is told, and what the queue holds."""

import logging
import threading
import weakref

import pytest

from hydit.errors import StoppedError
from hydit.host.activity import activity
from hydit.server.queue import Queue


def test_a_ticket_hears_of_slow_work_and_warnings_on_its_own_thread_alone(caplog):
    def work(pipeline, monitor):
        activity.info("Building engines ...")
        logging.getLogger("hydit.backends").info("Built one.")
        logging.getLogger("hydit.pipeline").warning("A poor size.")
        other = threading.Thread(target=logging.getLogger("hydit").warning, args=["Of another request."])
        other.start()
        other.join()

    with caplog.at_level("INFO", "hydit"):
        ticket = Queue(1).submit(lambda ticket: ticket.perform(work, None))
        ticket.result()
    assert ticket.state.activity == "Building engines ..."
    assert ticket.state.warnings == ["A poor size."]


def test_a_stopped_ticket_lets_go_of_its_work_at_once():
    def work(ticket):
        pytest.fail("it ran")

    queue = Queue(1)
    release = threading.Event()
    queue.submit(lambda _: release.wait(60))
    ticket = queue.submit(work)
    held = weakref.ref(work)
    del work
    ticket.stop()
    assert held() is None
    release.set()
    with pytest.raises(StoppedError):
        ticket.result()


def test_the_next_work_runs_while_the_last_result_is_saved():
    queue = Queue(1)
    second_ran = threading.Event()
    first = queue.submit(lambda _: None, finish=lambda _: second_ran.wait(10))
    queue.submit(lambda _: second_ran.set())
    assert first.result()
