"""Kernels, one family to a file. The op table imports every file here on its first use."""
