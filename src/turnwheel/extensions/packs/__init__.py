"""Tool packs: folders that bring skills, and tools that are executables or WASI modules."""
