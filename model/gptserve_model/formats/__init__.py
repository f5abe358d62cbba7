"""The file formats that hold a model."""
