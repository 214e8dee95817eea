"""One model on one study: binding, starting values, modes, restarts and the estimate."""
