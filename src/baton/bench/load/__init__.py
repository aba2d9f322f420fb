"""`baton bench`: sends a workload to a server, sums up the results as a run, and reports the runs."""
