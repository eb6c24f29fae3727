"""Files of any size that take no space, for tests of any package."""

from mpitrain.storage import ledger


def allow_gaps(monkeypatch):
    """What is never written then reads as zeros, with right checksums."""
    monkeypatch.setattr(ledger, "check_cover", lambda *_: None)
