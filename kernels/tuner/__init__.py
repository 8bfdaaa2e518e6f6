"""`tune`: sets each merge of a user's step against the kernels of XLA's that it replaces, on the GPU."""
