"""Programs to read and copy. They are not installed, and use only the library's public names."""
