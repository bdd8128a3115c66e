"""Secure aggregation (SecAgg+, Bell et al. 2020) as state machines with no I/O."""
