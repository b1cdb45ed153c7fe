"""What fsdpfix knows of quantised weights. It imports none of the libraries that make them."""
