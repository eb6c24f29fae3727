"""The ways to carry out a collective. `dispatch` is the entry; each is a generator that the progress engine drives."""
