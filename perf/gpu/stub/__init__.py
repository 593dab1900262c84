"""A stub GPU. Kernels are really compiled and their launches are counted, but nothing is computed."""
