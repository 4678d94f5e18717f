"""Read tables from files as people save them, and write predictions to files."""
