"""Code mode: the model writes Python, in which every tool is a function."""
