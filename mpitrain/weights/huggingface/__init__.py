"""Hugging Face folders, read and written without PyTorch. Importing this does not need the extra `hf`."""

from mpitrain.weights.huggingface.exporting import export, export_adapter
from mpitrain.weights.huggingface.pretrained import open_pretrained

__all__ = ["export", "export_adapter", "open_pretrained"]
