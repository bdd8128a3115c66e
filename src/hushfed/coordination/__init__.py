"""What a coordinator does around the rounds, whether its clients are simulated or real."""
