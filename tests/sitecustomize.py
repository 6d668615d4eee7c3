"""Python runs this at the start of every process of a test, since conftest.py puts this folder on PYTHONPATH.

Importing torch and Lightning makes millions of objects. Collecting among them, during the imports and again at exit,
would take about a third of a short process's time.
"""

import atexit
import gc

gc.set_threshold(200_000, 50, 100)
atexit.register(gc.freeze)
