"""The vocabulary that every layer shares: requests, events, errors and settings."""
