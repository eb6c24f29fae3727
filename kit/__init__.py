"""A kit that tests and times mpitrain on a GPU host with no network. `docs/gpu.md` describes it."""
