"""Jobs, the workers that run them, and the journal that remembers them."""
