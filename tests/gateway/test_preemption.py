"""While a port is overloaded, no other thread preempts the event loop."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from extproc.gateway import preemption
from extproc.gateway.preemption import note_overload


@pytest.fixture
def other_thread(monkeypatch):
    monkeypatch.setattr(preemption, "_overloaded_ports", set())
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(threading.get_native_id).result()
    note_overload("first", overloaded=False)


def test_other_threads_wait_for_their_turn_until_the_last_port_recovers(other_thread):
    note_overload("first", overloaded=True)
    note_overload("second", overloaded=True)
    note_overload("first", overloaded=False)
    assert os.sched_getscheduler(other_thread) == os.SCHED_BATCH
    assert os.sched_getscheduler(0) == os.SCHED_OTHER

    note_overload("second", overloaded=False)
    assert os.sched_getscheduler(other_thread) == os.SCHED_OTHER


def test_a_process_with_no_file_descriptor_left_keeps_its_policies(other_thread, monkeypatch):
    def iterdir(_):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", iterdir)
        note_overload("first", overloaded=True)
    assert os.sched_getscheduler(other_thread) == os.SCHED_OTHER
