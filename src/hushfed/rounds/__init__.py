"""One round, whatever it sums: the plan, the round and a client's side of it."""
