"""One service with hundreds of live sandboxes and thousands of known keys."""
