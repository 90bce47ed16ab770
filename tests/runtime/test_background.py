import os
import threading

import pytest

from streamblr.runtime.background import Background


def test_the_result_is_worked_out_once_on_another_thread():
    threads, go = [], threading.Event()
    job = Background(lambda: threads.append(threading.get_ident()) or go.wait())
    assert not job.wait(0.01)
    go.set()
    assert (job.result(), job.result(), job.wait(0)) == (True, True, True)
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


def test_an_error_reaches_whoever_takes_the_result():
    job = Background(lambda: 1 / 0)
    assert job.wait(10)
    with pytest.raises(ZeroDivisionError):
        job.result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_the_work_for_itself():
    parent, go = os.getpid(), threading.Event()
    (job := Background(lambda: os.getpid() != parent or go.wait())).start()
    if not (child := os.fork()):
        os._exit(0 if job.result() else 1)
    assert os.waitpid(child, 0)[1] == 0
    go.set()
