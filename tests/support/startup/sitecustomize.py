"""Every Python that the tests start runs this first.

The frameworks make millions of objects. Searching them for garbage, during the imports, in each fork and at exit, is
a quarter of a short process's time. A test of what happens at exit asks for the fixture `plain_python`.
"""

import atexit
import gc
import os

gc.set_threshold(50_000)
os.register_at_fork(after_in_child=gc.freeze)
atexit.register(gc.freeze)
