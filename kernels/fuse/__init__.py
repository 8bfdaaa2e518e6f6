"""The pass: replaces groups of the kernels in XLA's final program by kernels of ours that move fewer bytes."""
