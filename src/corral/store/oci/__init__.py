"""A client for OCI registries, which hold both engine images and models."""
