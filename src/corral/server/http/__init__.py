"""What every dialect stands on: the application, its guard, routes, bodies and errors."""
