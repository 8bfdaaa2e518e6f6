"""`fuse`'s pass, which replaces groups of the kernels in XLA's final program by kernels of ours that move fewer bytes.

It has three steps, with the data of `decisions.py` between them: `decide`, `verify` and `apply`.
"""
