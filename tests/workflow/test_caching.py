from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from workflow.caching import cached_property


def test_two_instances_compute_a_cached_property_at_the_same_time_and_each_once():
    both_inside = Barrier(2, timeout=60)

    class Waiter:
        @cached_property
        def turn(self):
            return both_inside.wait()

    waiters = [Waiter(), Waiter()]
    with ThreadPoolExecutor(2) as pool:
        turns = list(pool.map(lambda waiter: waiter.turn, waiters))
    assert (sorted(turns), [waiter.turn for waiter in waiters]) == ([0, 1], turns)
