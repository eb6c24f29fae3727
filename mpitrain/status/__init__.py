"""`mpitrain status`: what each run is doing. It starts no MPI, and changes nothing."""
