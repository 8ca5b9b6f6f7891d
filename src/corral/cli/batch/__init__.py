"""`corral batch`: a reply for each row of a file."""
