"""A model's chat template: conversations to text and tokens, and which of those tokens carry loss.

`template.py` shows the steps. `sandbox.py` runs the template, `tracing.py` finds where a record's text went,
`answers.py` finds the assistant's tokens, and `literal.py` keeps a special token that a message spells as text.
"""

from mpitrain.data.chat.template import ChatExample, ChatTemplate

__all__ = ["ChatExample", "ChatTemplate"]
