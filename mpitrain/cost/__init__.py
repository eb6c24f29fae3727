"""What a layout costs in memory and time, found without running a step."""
