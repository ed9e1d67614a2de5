"""The file format: archive, encoding, schemas and migrations."""
