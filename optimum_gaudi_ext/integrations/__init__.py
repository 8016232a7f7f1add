"""Small adapters, each for one optional library that it imports late."""
