"""StableHLO for exported programs with dynamic sizes or control flow, which the IR cannot hold."""
