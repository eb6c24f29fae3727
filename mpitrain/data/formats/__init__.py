"""Users' files as records: sentences, pairs, documents, conversations or prompts.

`readers.py` chooses a file's format, `base.py` says what a format is, and `files.py` gives every text format its lines.
"""

from mpitrain.data.formats.readers import read_aligned, read_conversations, read_documents, read_lines, read_prompts

__all__ = ["read_aligned", "read_conversations", "read_documents", "read_lines", "read_prompts"]
