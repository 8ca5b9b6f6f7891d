"""A model before it is loaded: finding it, sizing it, and the settings that it runs under."""
