"""JSON Schema: read into one dialect, split into variants, compiled and validated."""
