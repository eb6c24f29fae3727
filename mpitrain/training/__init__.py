"""The training loop and what lies between its steps: validation, checkpoints and callbacks."""
