"""From users' files to batches.

`formats/` reads files as records, `prepare/` makes a corpus of records, and `vocabulary/` turns text into tokens.
Training reads only `corpus.py` and `batches.py`.
"""
