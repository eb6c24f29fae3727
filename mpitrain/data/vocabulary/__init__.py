"""Text to token ids and back: by SentencePiece, by single characters, by a Hugging Face tokenizer, or as Marian."""

from mpitrain.data.vocabulary.base import Vocabulary, without_extras
from mpitrain.data.vocabulary.characters import CharacterVocabulary
from mpitrain.data.vocabulary.huggingface import HuggingFaceVocabulary
from mpitrain.data.vocabulary.marian import MarianVocabulary
from mpitrain.data.vocabulary.pieces import SentencePieceVocabulary

__all__ = [
    "CharacterVocabulary",
    "HuggingFaceVocabulary",
    "MarianVocabulary",
    "SentencePieceVocabulary",
    "Vocabulary",
    "without_extras",
]
