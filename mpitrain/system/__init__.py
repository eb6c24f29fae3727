"""What several packages need of the operating system: files, processes and control groups."""
