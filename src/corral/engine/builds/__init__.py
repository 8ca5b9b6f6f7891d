"""Finds, installs and checks the builds of llama.cpp that can run here."""
