from mpitrain.system.files import discard, draft_of, publish

__all__ = ["discard", "draft_of", "publish"]
