"""Groups of processes, and their collectives."""
