"""Where models come from: paths, the Hub and the cache."""
