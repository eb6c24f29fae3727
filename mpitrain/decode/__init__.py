"""Inference with a trained model: beam search, sampling, scoring and BLEU, in any layout."""
