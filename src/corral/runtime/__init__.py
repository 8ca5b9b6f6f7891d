"""Turns requests into events: checks them, loads workers and hands out their slots."""
