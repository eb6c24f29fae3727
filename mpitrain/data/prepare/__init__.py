"""Records to a corpus: the same one on any number of ranks, none of which holds it in memory.

`build.py` shows the stages. The root deals each one out in blocks of a fixed size, a round at a time, and what is
finished stays in a workspace, from which a stopped job goes on.
"""

from mpitrain.data.prepare.build import prepare

__all__ = ["prepare"]
