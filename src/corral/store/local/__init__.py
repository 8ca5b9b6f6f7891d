"""The models on this machine: their files, their records, and ways to make them here."""
