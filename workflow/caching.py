"""`functools.cached_property` as it is from Python 3.12. Use it wherever the body reads the database or may wait.

On 3.11 all instances of a class share one lock, so one slow body stalls every thread of the process.
"""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING:
    from functools import cached_property
else:

    def cached_property(function):
        # Not a subclass, which pydantic would take for a field.
        descriptor = functools.cached_property(function)
        descriptor.lock = nullcontext()
        return descriptor
