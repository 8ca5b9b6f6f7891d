"""What the machine has, what a model takes, and what fits."""
