"""Does an experiment give the same numbers under a strategy as on one device? And if not, why?"""

from .verdict import Verdict

__all__ = ["Verdict"]
