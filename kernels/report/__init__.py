"""`report`: what `fuse` does to a function, counted from compiled code, and timed where there is a GPU."""
