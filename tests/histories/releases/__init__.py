"""Released wheels, the files that they wrote, and the commands that run on them."""
