"""How time and memory follow the size of a job."""
