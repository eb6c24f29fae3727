"""What ends a job that fails or hangs, and says why."""
