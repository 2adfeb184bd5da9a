"""From held-out predictions to the scores of a run, and the doubts about them."""
