"""The client of a running Corral, for the library and the command line."""
