"""The cache of finished fits: fingerprints, keys, and the folder."""
