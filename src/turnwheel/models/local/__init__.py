"""The embedded model: llama.cpp on the CPU, in a child process."""
