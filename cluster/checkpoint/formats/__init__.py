"""The file formats. Each reads and writes in a module or folder of its own."""
