"""`mpitrain doctor`: what a job finds on this cluster, the problems that follow, and their fixes."""
