"""What `glm`, `boosting` and their blend share."""
