"""Records to a corpus: the same one on any number of ranks, none of which holds it in memory.

`build.py` shows the stages. The root plans each one and scatters it in blocks of a fixed size, so a rank other than
the root holds and sends only what concerns its own blocks.
"""

from mpitrain.data.prepare.build import prepare

__all__ = ["prepare"]
