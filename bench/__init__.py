"""The `fusednorm-bench` command. Its Python modules are internal."""
