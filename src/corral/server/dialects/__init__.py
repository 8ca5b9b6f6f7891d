"""Each API that the server speaks. A dialect translates, and decides nothing."""
