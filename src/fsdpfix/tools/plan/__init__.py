"""`fsdpfix plan`: the units, memory and traffic of a job, before it runs."""
