"""Regular expressions, parsed and restated for llguidance."""
