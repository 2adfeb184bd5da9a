"""The parts that the tasks' scores are made of, each from sums that add over sites."""
