"""What a layout costs in memory, time and traffic, found without running a step.

`parallel/dry_run` traces the real units, and `workload` divides a step as a layout would. From those, `peak_memory`
sizes a rank, `traffic` counts its messages, and `step_time` prices the step on a `cluster`.
"""
