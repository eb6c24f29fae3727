"""From presets, recipes, flags, corpora and checkpoints to the complete settings of a run."""
