"""From a group of kernels to one call of the generator."""
