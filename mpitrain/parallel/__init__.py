"""Runs the model's units over a mesh of ranks, with the numbers that one process would get.

`engine.py` is the way in. Each axis has its file: `data_parallel.py`, `zero.py` (FSDP), `tensor_parallel.py`,
`context_parallel.py`, and `pipeline_parallel.py` with `schedules.py`.
"""
