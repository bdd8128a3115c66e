"""One client's training step as a graph of operators, and the engine that runs it for a block."""
