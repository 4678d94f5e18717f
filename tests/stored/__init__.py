"""Model files that each release wrote, and the code that writes them."""
