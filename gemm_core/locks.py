"""Locks that a forked child can take."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A child has none of the other threads, so a fork waits until none of them holds it.

    A fork takes the newest of these first, and so must any code that nests them.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
