"""Spares a test's program the full garbage collections of importing torch and of leaving.

They take 40% of a short program's time. `gc.collect()` and young collections still work.
"""

import atexit
import gc


class FreezesWhenReleased:
    def __del__(self):
        gc.freeze()


gc.set_threshold(*gc.get_threshold()[:2], 1_000_000)
# torchblame's exit handler searches the heap, and would miss frozen objects. A handler's arguments
# are released only once every handler has run.
atexit.register(id, FreezesWhenReleased())
