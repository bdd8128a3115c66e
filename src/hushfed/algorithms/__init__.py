"""The built-in algorithms. Each runs on the one round, simulated or served."""
