"""From a text to a search space, with every fault that can be found without data."""
