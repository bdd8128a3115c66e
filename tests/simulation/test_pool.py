import threading
from contextlib import closing

import pytest
from hushfed.simulation.pool import Pool


@pytest.fixture
def pool():
    with closing(Pool(2)) as made:
        yield made


@pytest.fixture
def let_go(pool):
    """Until it is called, the pool's other thread is busy."""
    begun, free = threading.Event(), threading.Event()
    pool.submit(lambda: (begun.set(), free.wait(60)))
    assert begun.wait(60)
    yield free.set
    free.set()


def test_the_caller_works_while_it_waits_but_takes_no_held_job(pool, let_go):
    held = pool.hold(threading.get_ident)
    assert pool.work_until(pool.submit(threading.get_ident)) == threading.get_ident()
    let_go()
    assert held() != threading.get_ident()


def test_jobs_are_taken_in_order_of_urgency(pool, let_go):
    taken, done = [], threading.Event()
    pool.in_lull(lambda: (taken.append("lull"), done.set()))
    pool.submit(lambda: taken.append("open"), last=True)
    pool.hold(lambda: taken.append("held"))
    pool.hold(lambda: taken.append("first"), first=True)
    let_go()
    assert done.wait(60) and taken == ["first", "held", "open", "lull"]


def test_work_for_a_lull_that_never_came_is_done_once_by_the_caller(pool):
    threads = []
    result = pool.in_lull(lambda: threads.append(threading.get_ident()))
    pool.submit(int).result()
    result()
    pool.submit(int, last=True).result()
    pool.close()
    assert threads == [threading.get_ident()]


def test_ctrl_c_in_another_threads_job_leaves_nobody_waiting(pool, let_go):
    def interrupted():
        raise KeyboardInterrupt

    other, own = pool.submit(interrupted), pool.submit(int)
    with pytest.raises(KeyboardInterrupt):
        pool.work_until(own)
    assert other.done()
