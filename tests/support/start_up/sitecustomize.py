"""Every Python that a test starts runs this first, or it would spend a third of its time on collecting garbage."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
