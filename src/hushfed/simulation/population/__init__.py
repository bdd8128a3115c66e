"""Who answers in a simulation, and when; and whom the result serves."""
