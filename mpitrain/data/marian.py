from mpitrain.data.vocabulary import MarianVocabulary

__all__ = ["MarianVocabulary"]
